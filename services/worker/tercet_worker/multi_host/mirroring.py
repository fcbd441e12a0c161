"""Repeats the leader's calls of `Device` on the followers.

An argument that an earlier call returned is spread over the hosts' devices, and cannot be sent. It goes as a
reference to each follower's own result, which the follower keeps until the leader has dropped its own.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class _Reference:
    number: int  # Both sides number the arrays that calls return, in the same order.


class CallSender:
    """The leader's `Device.mirror`."""

    def __init__(self, send: Callable[[str, Any], None]) -> None:
        self._send = send
        self._numbers = itertools.count()
        self._references: dict[int, _Reference] = {}  # By the `id` of each result that is still alive.
        self._dropped: deque[_Reference] = deque()  # Any thread may append.

    def __call__(self, method: str, arguments: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        encoded = jax.tree.map(lambda each: self._references.get(id(each), each), arguments)
        self._send(method, (jax.device_get(encoded), dropped))
        result = call()
        for array in jax.tree.leaves(result):
            reference = self._references[id(array)] = _Reference(next(self._numbers))
            weakref.finalize(array, self._drop, id(array), reference)
        return result

    def _drop(self, array_id: int, reference: _Reference) -> None:
        self._references.pop(array_id, None)
        self._dropped.append(reference)


class CallReceiver:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._numbers = itertools.count()
        self.results: dict[_Reference, jax.Array] = {}

    def __call__(self, method: str, details: tuple[Any, list[_Reference]]) -> None:
        encoded, dropped = details
        for reference in dropped:
            del self.results[reference]
        arguments = jax.tree.map(
            lambda each: self.results[each] if isinstance(each, _Reference) else each, encoded
        )
        for array in jax.tree.leaves(getattr(self._device, method)(*arguments)):
            self.results[_Reference(next(self._numbers))] = array
