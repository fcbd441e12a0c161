"""Turns an image processor's output into a tower's inputs, in arrays whose shapes depend only on a bucket.

All that follows from an image's grid is worked out here, on the host, and is an argument of the program.
Patches are listed feature by feature, so a bucket's padding comes after them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tercet_common.kv_cache.block_counts import cdiv

type Array = NDArray[Any]
type Arrays = dict[str, Array]
type Shapes = dict[str, tuple[tuple[int, ...], type]]


class View(NamedTuple):
    num_features: int
    arrays: Arrays  # With no padding yet.


@dataclass(frozen=True, kw_only=True)
class ViewFormat(ABC):
    """Every tower takes `pixels`, and `segments`: 0 and the number of real patches."""

    # Whether views come in such different sizes that several buckets pay for their compilation.
    has_many_sizes: ClassVar[bool] = False
    _repeating: ClassVar[tuple[str, ...]] = ()  # The inputs that are padded with their last entry.

    patches_per_feature: int
    view_features: int = 0  # Those of every view, or 0 if an image is one view of any size.

    @abstractmethod
    def views(self, processed: Mapping[str, Array]) -> list[View]:
        """Cut up what the processor made of one image."""

    @abstractmethod
    def shapes(self, bucket: int) -> Shapes:
        """The shape and type of each input but `segments`, for a bucket of so many features."""

    def padded(self, view: View | None, bucket: int, dtype: np.dtype[Any]) -> Arrays:
        """Return the tower's inputs, with pixels in `dtype`. Those for no view are all padding."""
        num_patches = view.num_features * self.patches_per_feature if view else 0
        arrays = {"segments": np.array([0, num_patches], np.int32)}
        for name, (shape, kind) in self.shapes(bucket).items():
            arrays[name] = padded = np.zeros(shape, dtype if name == "pixels" else kind)
            if view:
                own = view.arrays[name]
                padded[: len(own)] = own
                if name in self._repeating:
                    padded[len(own) :] = own[-1]
        return arrays


@dataclass(frozen=True, kw_only=True)
class Squares(ViewFormat):
    """Views of one size, as SigLIP and CLIP take them."""

    side: int  # In pixels.

    def views(self, processed: Mapping[str, Array]) -> list[View]:
        pixels = processed["pixel_values"]
        if pixels.shape[-3:] != (3, self.side, self.side):
            raise ValueError(f"its views are {list(pixels.shape[-3:])}, but the tower's side is {self.side}")
        squares = pixels.reshape(-1, 1, *pixels.shape[-3:])
        return [View(self.view_features, {"pixels": each}) for each in squares]

    def shapes(self, bucket: int) -> Shapes:
        return {"pixels": ((1, 3, self.side, self.side), np.float32)}


@dataclass(frozen=True, kw_only=True)
class _Grid(ViewFormat):
    """One view of any height and width. `positions` has each patch's place on the grid's two axes."""

    patch_values: int  # The numbers in one patch.

    @property
    def merge_size(self) -> int:
        return round(self.patches_per_feature**0.5)

    def shapes(self, bucket: int) -> Shapes:
        patches = bucket * self.patches_per_feature
        return {"pixels": ((patches, self.patch_values), np.float32), "positions": ((patches, 2), np.int32)}

    def _view(self, pixels: Array, positions: Array, **more: Array) -> list[View]:
        if pixels.shape[1] != self.patch_values:
            raise ValueError(
                f"its patches have {pixels.shape[1]} values, but the tower's have {self.patch_values}"
            )
        return [
            View(len(pixels) // self.patches_per_feature, {"pixels": pixels, "positions": positions} | more)
        ]

    def _positions(self, rows: int, columns: int) -> Array:
        """The row and column of each patch, with those that merge into one feature together."""
        size = self.merge_size
        grid = np.indices((rows, columns)).reshape(2, rows // size, size, columns // size, size)
        return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


@dataclass(frozen=True, kw_only=True)
class WindowedGrid(_Grid):
    """Qwen2.5-VL's. Most layers attend within windows, so patches are sorted by window.

    `windows` has the patch at which each begins, and `unsorted` has each feature's place in that order.
    """

    has_many_sizes = True
    _repeating = ("windows",)

    window_side: int  # In features.

    def views(self, processed: Mapping[str, Array]) -> list[View]:
        ((_, rows, columns),) = processed["image_grid_thw"]
        positions, patches = self._positions(rows, columns), self.patches_per_feature
        window_rows, window_columns = (positions[::patches] // (self.merge_size * self.window_side)).T
        windows = window_rows * (window_columns.max() + 1) + window_columns
        order = np.argsort(windows, kind="stable")
        by_window = (order[:, None] * patches + np.arange(patches)).ravel()
        starts = np.append(0, np.cumsum(np.bincount(windows))) * patches
        pixels = processed["pixel_values"][by_window]
        return self._view(pixels, positions[by_window], windows=starts, unsorted=np.argsort(order))

    def shapes(self, bucket: int) -> Shapes:
        most_windows = cdiv(bucket, self.window_side) + 1  # A strip has the most.
        return super().shapes(bucket) | {
            "windows": ((most_windows + 1,), np.int32),
            "unsorted": ((bucket,), np.int32),
        }


@dataclass(frozen=True, kw_only=True)
class InterpolatedGrid(_Grid):
    """Qwen3-VL's. A square table of position embeddings is stretched over the grid.

    A patch's is the sum of the table's four entries at `corners`, times their `shares`.
    """

    has_many_sizes = True

    table_side: int

    def views(self, processed: Mapping[str, Array]) -> list[View]:
        ((_, *sizes),) = processed["image_grid_thw"]
        positions, last = self._positions(*sizes), self.table_side - 1
        places = positions * last / np.maximum(np.array(sizes) - 1, 1)
        before = places.astype(np.int32)
        entries = np.stack([before, np.minimum(before + 1, last)], -1)  # [patches, axis, neighbour]
        nearness = np.stack([1 - (places - before), places - before], -1)
        corners = entries[:, 0, :, None] * self.table_side + entries[:, 1, None, :]
        shares = nearness[:, 0, :, None] * nearness[:, 1, None, :]
        return self._view(
            processed["pixel_values"], positions, corners=corners.reshape(-1, 4), shares=shares.reshape(-1, 4)
        )

    def shapes(self, bucket: int) -> Shapes:
        shape = bucket * self.patches_per_feature, 4
        return super().shapes(bucket) | {"corners": (shape, np.int32), "shares": (shape, np.float32)}


@dataclass(frozen=True, kw_only=True)
class PixelGrid(_Grid):
    """Pixtral's, whose processor leaves the image whole."""

    has_many_sizes = True

    patch_side: int

    def views(self, processed: Mapping[str, Array]) -> list[View]:
        (image,), side = processed["pixel_values"], self.patch_side
        channels, rows, columns = len(image), image.shape[1] // side, image.shape[2] // side
        positions = self._positions(rows, columns)
        patches = image.reshape(channels, rows, side, columns, side).transpose(1, 3, 0, 2, 4)
        return self._view(patches[*positions.T].reshape(len(positions), -1), positions)


@dataclass(frozen=True, kw_only=True)
class PooledGrid(_Grid):
    """Gemma 4's. Its processor gives each patch's column and row, and makes all images about one size."""

    def views(self, processed: Mapping[str, Array]) -> list[View]:
        (pixels,), (positions,) = processed["pixel_values"], processed["image_position_ids"]
        is_real = positions[:, 0] >= 0
        return self._view(pixels[is_real], positions[is_real])
