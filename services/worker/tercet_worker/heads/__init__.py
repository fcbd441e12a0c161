"""What the step loop asks of a kind of head, which turns hidden states into a step's result."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import jax

from tercet.v1 import worker_pb2
from tercet_common.settings import WorkerSettings
from tercet_platform import Platform
from tercet_runtime.execution.programs import LoweredProgram, ProgramKey
from tercet_runtime.model import Model
from tercet_worker.capacity import Capacity
from tercet_worker.input_batch import InputBatch
from tercet_worker.programs.forward import ForwardPass
from tercet_worker.sequences import Sequence, Step
from tercet_worker.shapes import DeviceShapes
from tercet_worker.step_output import StepOutput

if TYPE_CHECKING:
    from tercet_worker.device import Device


class PendingStep(Protocol):
    """A step whose forward pass is queued on the device."""

    def finish(self, masks: worker_pb2.Masks | None) -> None:
        """Queue the rest of the step, without waiting. It is called once, before the next step starts."""

    def collect(self) -> StepOutput:
        """Block until the step has run. It is called on another thread, while later steps start."""


class StepLimits(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int
    reads_every_token: bool = False  # If not, the last layer may skip the tokens that are not read.


class Head(ABC):
    """A replica has one head, which owns its programs and its state on the device."""

    yields_tokens: ClassVar[bool] = False  # Whether an output is a token, which the next row computes.
    info = b""  # For the scheduler's half of the head.

    def __init__(self, device: "Device") -> None:
        self.device = device
        self.capacity = device.capacity
        # The last token sampled in each seq slot, which the forward pass reads, and the head's own arrays.
        self.last_tokens, self.state = device.allocate(ProgramKey("allocate"))

    @staticmethod
    def step_limits(model: Model, platform: Platform, settings: WorkerSettings) -> StepLimits:
        """Fill in what the settings leave open. Raises a StartupError for any that the head cannot follow."""
        return StepLimits(
            settings.max_num_seqs or platform.default_max_num_seqs,
            settings.max_num_batched_tokens or platform.default_max_num_batched_tokens,
            reads_every_token=bool(model.hidden_layer_ids),  # A draft head does.
        )

    @staticmethod
    def state_shapes(shapes: DeviceShapes) -> Any:
        """The shapes of `state`, which starts as zeros."""
        return None

    @staticmethod
    def reserved_bytes(capacity: Capacity, platform: Platform) -> int:
        """The most that the head holds on a device, which the KV cache must leave free."""
        return 0

    @staticmethod
    @abstractmethod
    def lower(forward: ForwardPass, tokens: int, hidden: jax.ShapeDtypeStruct) -> Iterator[LoweredProgram]:
        """Lower the programs for one token bucket, whose forward pass gives `hidden`."""

    @abstractmethod
    def new_sequence(self, new: worker_pb2.NewSequence, seq_slot: int) -> Sequence:
        """Read the head's parameters of a sequence. Raises ProtocolError."""

    @abstractmethod
    async def start(self, step: Step, batch: InputBatch) -> PendingStep:
        """Queue the forward pass, and whatever follows it that needs no masks."""

    def forward(self, batch: InputBatch) -> jax.Array:
        return self.device.run_model(
            "forward", batch.token_bucket, self.last_tokens, batch.packed, batch.feature_sources
        )
