"""Makes a step's grammar masks on a thread, while the worker runs the forward pass."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from tercet.v1 import worker_pb2
from tercet_scheduler.engine.delivery import Delivery

type Failures = list[tuple[int, Exception]]  # By sequence id.


class MaskMaker:
    def __init__(self) -> None:
        # One thread, so a sequence that moves between workers still has its masks made in order.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="masks")

    async def make(self, step_id: int, deliveries: list[Delivery]) -> tuple[worker_pb2.Masks, Failures]:
        rows = [(delivery, len(delivery.sequence.token_ids)) for delivery in deliveries]
        return await asyncio.wrap_future(self._thread.submit(_make, step_id, rows))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _make(step_id: int, rows: list[tuple[Delivery, int]]) -> tuple[worker_pb2.Masks, Failures]:
    masks: dict[int, bytes] = {}
    failures: Failures = []
    for delivery, length in rows:
        try:
            if (mask := delivery.next_mask(length)) is not None:
                masks[delivery.sequence.id] = mask
        except Exception as error:  # One grammar's fault must not cost the other rows their step.
            failures.append((delivery.sequence.id, error))
    message = worker_pb2.Masks(step_id=step_id, sequence_ids=masks, bitmasks=b"".join(masks.values()))
    return message, failures
