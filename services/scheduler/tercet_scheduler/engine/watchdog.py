"""Detects a worker that has frozen or hung while its connection stays open."""

import asyncio
from typing import NoReturn

from tercet.v1 import worker_pb2
from tercet_scheduler.core.step import ProtocolError

BEATS_PER_TIMEOUT = 5


class Watchdog:
    """Counts time in its own wake-ups, so that a stall of the scheduler is not blamed on a worker."""

    def __init__(self, heartbeat_timeout: float, step_timeout: float) -> None:
        self._heartbeat_timeout = heartbeat_timeout
        self._step_timeout = step_timeout
        self._silence = 0.0
        # This clock runs slower while a step with a `timeout_factor` is unanswered, since all waits for it.
        self._now = 0.0
        self._factors: dict[int, int] = {}  # By step id.
        self._tick_seconds = min(heartbeat_timeout, step_timeout) / BEATS_PER_TIMEOUT
        # When each unanswered step, transfer or load of an image could have begun.
        self._in_order: dict[str, float] = {}
        self._unordered: dict[str, float] = {}  # One with a timeout counts from the end of that.

    def sent(self, request: worker_pb2.StepRequest) -> None:
        match request.WhichOneof("body"):
            case "plan":
                self._in_order[f"step {request.plan.step_id}"] = self._now
                self._factors[request.plan.step_id] = request.plan.timeout_factor
            case "offer" if request.offer.hashes:
                self._unordered[f"offer {request.offer.transfer_id}"] = (
                    self._now + request.offer.timeout_ms / 1000
                )
            case "save":
                self._in_order[f"save {request.save.transfer_id}"] = self._now
            case "offer":
                self._in_order[f"offer {request.offer.transfer_id}"] = self._now
            case "pull":
                self._unordered[f"pull {request.pull.transfer_id}"] = (
                    self._now + request.pull.timeout_ms / 1000
                )
            case "load_image":
                self._unordered[f"image {request.load_image.image_id}"] = self._now

    def heard(self, response: worker_pb2.StepResponse) -> None:
        self._silence = 0.0
        match response.WhichOneof("body"):
            case "result":
                self._in_order.pop(f"step {response.result.step_id}", None)
                self._factors.pop(response.result.step_id, None)
                self._in_order = dict.fromkeys(self._in_order, self._now)
            case "offered":
                self._in_order.pop(f"offer {response.offered.transfer_id}", None)
                self._unordered.pop(f"offer {response.offered.transfer_id}", None)
            case "saved":
                self._in_order.pop(f"save {response.saved.transfer_id}", None)
            case "pulled":
                self._unordered.pop(f"pull {response.pulled.transfer_id}", None)
            case "image_loaded":
                self._unordered.pop(f"image {response.image_loaded.image_id}", None)

    async def watch(self) -> NoReturn:
        """Run until the worker is overdue, and then raise a ProtocolError."""
        while True:
            await asyncio.sleep(self._tick_seconds)
            self.tick()

    def tick(self) -> None:
        if self._silence >= self._heartbeat_timeout:
            raise ProtocolError(f"it sent no heartbeat for {self._heartbeat_timeout:g} s")
        factor = max([1, *self._factors.values()])
        for name, since in (self._in_order | self._unordered).items():
            if self._now - since >= self._step_timeout:
                raise ProtocolError(f"it did not answer {name} within {factor * self._step_timeout:g} s")
        self._silence += self._tick_seconds
        self._now += self._tick_seconds / factor
