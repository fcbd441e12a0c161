"""Decodes images and runs their processor on threads, and holds the result until the scheduler drops it."""

import asyncio
import io
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import Any, NamedTuple, NoReturn

import numpy as np
import PIL.Image

from tercet.v1 import worker_pb2
from tercet_common.errors import StartupError
from tercet_common.inputs.image_files import ImageError
from tercet_common.inputs.span_data import ImageData
from tercet_common.protocol import LOADED_IMAGES_PER_RANK
from tercet_runtime.vision.tower import Tower
from tercet_runtime.vision.views import Arrays
from tercet_worker.capacity import Capacity
from tercet_worker.errors import ProtocolError

logger = logging.getLogger(__name__)

_TRIAL_SIDE = 64


class LoadedView(NamedTuple):
    num_features: int
    bucket: int
    arrays: Arrays  # The tower's inputs.


type Preprocess = Callable[[bytes], list[LoadedView]]


def preprocess(tower: Tower, capacity: Capacity, dtype: np.dtype[Any], data: bytes) -> list[LoadedView]:
    """Turn a span's data into the tower's inputs. Raises ImageError."""
    assert tower.processor
    assert capacity.features
    image = ImageData.decode(data)
    layout, views = tower.processor.layout(image.width, image.height), []
    if layout.features_per_view > capacity.features.view_buckets[-1]:
        raise ImageError(f"takes {layout.features_per_view} tokens, which is more than the model's context")
    for view in tower.views.views(tower.processor.pixels(image)):
        bucket = capacity.features.view_bucket(view.num_features)
        views.append(LoadedView(view.num_features, bucket, tower.views.padded(view, bucket, dtype)))
    if (sizes := [view.num_features for view in views]) != [layout.features_per_view] * layout.num_views:
        raise ValueError(f"it counts {layout.num_features} features, and the tower would give {sum(sizes)}")
    return views


def check_processor(load: Preprocess) -> None:
    """Refuse a processor that does not fit the tower, before any request finds out."""
    file = io.BytesIO()
    PIL.Image.new("RGB", (_TRIAL_SIDE, _TRIAL_SIDE)).save(file, "PNG")
    try:
        load(ImageData(_TRIAL_SIDE, _TRIAL_SIDE, "", file.getvalue()).encode())
    except ImageError:
        return  # The context is too short for this picture.
    except Exception as error:  # It is transformers' code, on the checkpoint's settings.
        raise StartupError(f"The image processor does not fit the vision tower: {error}") from error


class ImageLoader:
    """The images of one step stream."""

    def __init__(self, load: Preprocess | None, threads: Executor, num_dp_ranks: int) -> None:
        self._load, self._threads = load, threads
        self._max_loaded = num_dp_ranks * LOADED_IMAGES_PER_RANK if load else 0
        self._loads: dict[int, asyncio.Future[list[LoadedView]]] = {}
        self._answers: asyncio.Queue[worker_pb2.ImageLoaded] = asyncio.Queue()
        self._claimed: deque[LoadedView] = deque()

    def load(self, request: worker_pb2.LoadImage) -> None:
        if request.image_id in self._loads or len(self._loads) == self._max_loaded:
            raise ProtocolError(
                f"image {request.image_id} is not new, or is past the limit, {self._max_loaded}"
            )
        assert self._load
        image_id, loop = request.image_id, asyncio.get_running_loop()
        self._loads[image_id] = future = loop.run_in_executor(self._threads, self._load, request.data)
        future.add_done_callback(lambda _: self._answer(image_id, future))

    def drop(self, image_id: int) -> None:
        if image_id not in self._loads or not self._loads.pop(image_id).done():
            raise ProtocolError(f"image {image_id} cannot be dropped, since its load was not answered")

    def claim(self, plan: worker_pb2.Plan) -> None:
        """Keep the views that a plan encodes, as it arrives. Their images may be dropped before it runs."""
        for view in plan.views:
            if view.HasField("image_id"):
                load = self._loads.get(view.image_id)
                if not (load and load.done()) or load.exception() or view.index >= len(load.result()):
                    raise ProtocolError(f"view {view.index} of image {view.image_id} is not loaded")
                self._claimed.append(load.result()[view.index])

    def next_claimed(self) -> LoadedView:
        return self._claimed.popleft()

    async def answer(self, send: Callable[[worker_pb2.StepResponse], Awaitable[None]]) -> NoReturn:
        while True:
            await send(worker_pb2.StepResponse(image_loaded=await self._answers.get()))

    def close(self) -> None:
        for load in self._loads.values():
            load.cancel()

    def _answer(self, image_id: int, load: asyncio.Future[list[LoadedView]]) -> None:
        if load.cancelled():
            return
        cause = str(error) if (error := load.exception()) else ""
        if error and not isinstance(error, ImageError):
            logger.warning("The image processor failed", exc_info=error)
            cause = f"makes the model's processor fail: {type(error).__name__}: {error}"
        self._answers.put_nowait(worker_pb2.ImageLoaded(image_id=image_id, error=cause))
