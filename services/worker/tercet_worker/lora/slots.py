"""The adapters that one step stream has sent, and the slots that it has filled with them."""

import asyncio
import functools
import math

import jax.numpy as jnp
import numpy as np

from tercet.v1 import worker_pb2
from tercet_worker.device import Device
from tercet_worker.errors import ProtocolError
from tercet_worker.inbox import Inbox
from tercet_worker.lora.banks import Matrices, PackedAdapter

_DTYPES = ("float32", "float16", "bfloat16")


class LoraSlots:
    """The scheduler decides which adapters are held and fill which slots. This checks and does it."""

    def __init__(self, device: Device, limits: worker_pb2.LoraLimits, inbox: Inbox) -> None:
        self.filled: set[int] = set()  # The slots that are filled, as the next plan will find them.
        self._device = device
        self._limits = limits
        self._inbox = inbox
        self._targets = {target.name: target for target in limits.targets}
        self._arriving: dict[str, Matrices] = {}
        self._held: dict[bytes, asyncio.Future[PackedAdapter]] = {}

    def add_part(self, part: worker_pb2.AdapterPart) -> None:
        name, lora_rank, a, b = part.target, part.rank, part.a, part.b
        if (target := self._targets.get(name)) is None or name in self._arriving:
            raise ProtocolError(
                f"an adapter's part must be for one of the targets, once, not for {name[:200]!r}"
            )
        if (
            not 1 <= lora_rank <= self._limits.max_rank
            or part.dtype not in _DTYPES
            or not math.isfinite(part.scale)
        ):
            raise ProtocolError(f"the rank, dtype or scale of the part for {name} is out of range")
        dtype = jnp.dtype(part.dtype)
        if (len(a), len(b)) != (
            lora_rank * target.num_inputs * dtype.itemsize,
            lora_rank * target.num_outputs * dtype.itemsize,
        ):
            raise ProtocolError(f"the matrices of the part for {name} do not fit it")
        self._arriving[name] = Matrices(
            np.frombuffer(a, dtype).reshape(lora_rank, -1),
            np.frombuffer(b, dtype).reshape(-1, lora_rank),
            part.scale,
        )

    def fill(self, request: worker_pb2.FillSlot) -> None:
        if request.slot >= self._limits.num_slots:
            raise ProtocolError(f"slot {request.slot} is not among the worker's {self._limits.num_slots}")
        if request.dropped_adapter_id and self._held.pop(request.dropped_adapter_id, None) is None:
            raise ProtocolError("the adapter to drop is not held")
        if self._arriving:
            if len(self._held) == self._limits.max_held_adapters:
                raise ProtocolError(f"{len(self._held)} adapters are already held")
            # Packing begins at once, while the steps before it run.
            arrived, self._arriving = self._arriving, {}
            self._held[request.adapter_id] = asyncio.get_running_loop().run_in_executor(
                None, self._device.bank_layout.pack, arrived
            )
        if (packing := self._held.get(request.adapter_id)) is None:
            raise ProtocolError(f"the adapter for slot {request.slot} has no parts, and is not held")
        self._inbox.put_action(functools.partial(self._write, request.slot, packing))

    async def _write(self, slot: int, packing: asyncio.Future[PackedAdapter]) -> None:
        adapter = await packing
        await self._device.wait_for_copy_queue(1)
        self._device.fill_lora_slot(slot, adapter)
        self.filled.add(slot)
