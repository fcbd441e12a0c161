"""The images that one worker holds as pixels, or is decoding.

No step waits for an image: its views are planned only once the worker has answered that it is loaded. So an
image that is damaged fails before any of its tokens has been computed.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tercet_scheduler.core.allocation import Allocation
from tercet_scheduler.core.inputs.images import Image


class LoadImage(NamedTuple):
    image_id: int
    data: bytes


class DropImage(NamedTuple):
    image_id: int


type ImageCommand = LoadImage | DropImage


@dataclass(eq=False, slots=True)
class _Load:
    key: bytes
    image_id: int
    users: dict[Allocation, Image] = field(default_factory=dict)
    is_answered: bool = False
    is_ready: bool = False


class ImageLoads:
    def __init__(self, max_loaded: int) -> None:
        self._max_loaded = max_loaded
        self._ids = itertools.count(1)
        self._loads: dict[bytes, _Load] = {}  # By the image's key. One that is unanswered may have no user.
        self._commands: deque[ImageCommand] = deque()

    def next_command(self) -> ImageCommand | None:
        return self._commands.popleft() if self._commands else None

    def ready_id(self, image: Image) -> int | None:
        load = self._loads.get(image.key)
        return load.image_id if load and load.is_ready else None

    def decoding_for(self) -> list[Allocation]:
        """The sequences with an image that the worker has not answered for."""
        return [user for load in self._loads.values() if not load.is_answered for user in load.users]

    def request(self, allocation: Allocation, images: Sequence[Image]) -> None:
        """Load the images that a sequence needs next, in order, as far as there is room."""
        for image in images:
            if image.key not in self._loads:
                if len(self._loads) == self._max_loaded:
                    return
                self._loads[image.key] = load = _Load(image.key, next(self._ids))
                self._commands.append(LoadImage(load.image_id, image.data))
            self._loads[image.key].users.setdefault(allocation, image)

    def keep_only(self, allocation: Allocation, images: Sequence[Image]) -> None:
        """Give up a sequence's other images, and any after one that it lacks, for which they make room."""
        kept = {image.key for image in itertools.takewhile(lambda each: each.key in self._loads, images)}
        for load in list(self._loads.values()):
            if load.key not in kept and allocation in load.users:
                del load.users[allocation]
                self._drop_if_unused(load)

    def answer(self, image_id: int, *, succeeded: bool) -> dict[Allocation, Image] | None:
        """Take a worker's answer, and return those who waited for it. None means that none was due."""
        due = (each for each in self._loads.values() if each.image_id == image_id and not each.is_answered)
        if (load := next(due, None)) is None:
            return None
        load.is_answered, load.is_ready = True, succeeded
        self._drop_if_unused(load)
        return load.users.copy()

    def _drop_if_unused(self, load: _Load) -> None:
        if load.is_answered and not load.users:
            del self._loads[load.key]
            self._commands.append(DropImage(load.image_id))
