"""The ways in which files store a quantized weight. Each is read exactly, into a `Quantized`."""

import dataclasses
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from tercet_common.errors import StartupError
from tercet_kernels.quantized import FLOAT4, FLOAT8, INT4, INT8, ZERO_POINT_STEPS, Quantized
from tercet_kernels.quantizing import Scheme
from tercet_runtime.checkpoint_tensors import FLOAT_DTYPES, NUMPY_DTYPES, StoredTensor, read_tensor
from tercet_runtime.quantization.targets import NVFP4, QuantizationTarget

type Array = np.ndarray[Any, Any]

_EXPONENTS = ("U8", "F8_E8M0")  # Scales that are powers of two.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble of a word that holds each of eight outputs.


@dataclass(frozen=True)
class Encoding(ABC):
    """The tensors of one quantized weight. Creating it checks them against each other and the config."""

    target: QuantizationTarget
    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None = None
    tensor_scale: StoredTensor | None = None  # NVFP4's scale for all of the groups' scales.
    column_groups: StoredTensor | None = None  # GPTQ's `g_idx`: the group of each column.

    def __post_init__(self) -> None:
        if len(self.codes.shape) < 2 or not all(self.codes.shape):
            raise StartupError(
                f"Tensor {self.codes.name!r} of shape {self.codes.shape} is no quantized weight."
            )
        if self.target.scheme.has_zeros and not self.zeros:
            raise StartupError(f"The checkpoint is missing the zero points of tensor {self.codes.name!r}.")
        self._check()

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The weight's shape, [..., N, K]."""

    @property
    def parts(self) -> list[StoredTensor]:
        parts = self.codes, self.scales, self.zeros, self.tensor_scale, self.column_groups
        return [part for part in parts if part]

    @property
    def is_transposed(self) -> bool:
        return self.target.is_transposed

    @property
    def scheme(self) -> Scheme:
        """The scheme of the `Quantized` that `read` returns."""
        depth, dtype = self.shape[-1], "F32" if self.tensor_scale else self.scales.dtype
        return dataclasses.replace(
            self.target.scheme,
            group_size=math.gcd(depth, self.target.scheme.group_size or depth),
            scale=NUMPY_DTYPES["BF16" if dtype in _EXPONENTS else dtype],
        )

    @abstractmethod
    def read(self) -> Quantized: ...

    @abstractmethod
    def _check(self) -> None: ...

    @property
    def _blocks(self) -> tuple[int, ...]:
        """The number of scales along each axis. An axis's last block may be partial."""
        *leading, rows, depth = self.shape
        return (
            *leading,
            -(-rows // self.target.block_rows),
            -(-depth // (self.target.scheme.group_size or depth)),
        )

    def _read_scales(self) -> Array:
        scales = read_tensor(self.scales)
        if self.scales.dtype in _EXPONENTS:
            scales = (scales.astype(np.uint16) << 7).view(jnp.bfloat16)
        return _finite(scales, self.scales)

    def _by_group(self, by_block: Array) -> Array:
        """Expand a value for each block, or a single value, to one for each group of each row."""
        *_, rows, depth = self.shape
        columns, size = self.target.scheme.group_size or depth, self.scheme.group_size or depth
        shape = self._blocks
        blocks = by_block.reshape(shape) if by_block.size > 1 else np.broadcast_to(by_block.flat[0], shape)
        groups = blocks.repeat(self.target.block_rows, -2).repeat(columns // size, -1)
        return groups[..., :rows, : depth // size]


class Compressed(Encoding):
    """compressed-tensors and FP8: codes run along K, a byte each or packed from a word's low bits."""

    _scale_dtypes: ClassVar[tuple[str, ...]] = FLOAT_DTYPES + _EXPONENTS

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, words = self._as_stored(tuple(self.codes.shape))
        code = self.target.scheme.code
        word_bits = 32 if self.codes.dtype == "I32" else 8 if code == FLOAT4 else None
        codes_in_word = word_bits // jax.dtypes.itemsize_bits(code) if word_bits else 1
        return *leading, words * codes_in_word

    def read(self) -> Quantized:
        code, codes, scales = self.target.scheme.code, read_tensor(self.codes), self._read_scales()
        if self.is_transposed:
            codes, scales = np.ascontiguousarray(codes.view(np.uint8).mT), np.atleast_2d(scales).mT
        if self.codes.dtype == "I32":
            codes = _signed_codes(codes, code)
        elif code == FLOAT4:
            codes = _nibbles(codes)
        elif code == INT4:
            codes = codes & 15
        zeros = None
        if self.zeros and self.scheme.has_zeros:
            zeros = self._by_group(self._read_zeros(self.zeros) * ZERO_POINT_STEPS)
        return Quantized(codes.view(code), self._by_group(scales), zeros)

    def _read_zeros(self, stored: StoredTensor) -> Array:
        zeros = read_tensor(stored)
        if stored.dtype == "I8":
            if zeros.min() < -8 or zeros.max() > 7:
                raise StartupError(f"Tensor {stored.name!r} has a zero point that 4 bits cannot hold.")
            return zeros
        return _nibbles(zeros.swapaxes(-1, -2)).swapaxes(-1, -2)[..., : self._blocks[-2], :].view(np.int8) - 8

    def _check(self) -> None:
        if self.target.scheme == NVFP4 and not self.tensor_scale:
            raise StartupError(f"The checkpoint is missing the global scale of tensor {self.codes.name!r}.")
        stored_as = {INT8: ("I8", "I32"), INT4: ("I8", "I32"), FLOAT8: ("F8_E4M3",), FLOAT4: ("U8", "I8")}
        _require(self.codes, stored_as[self.target.scheme.code], tuple(self.codes.shape))
        *leading, rows, groups = blocks = self._blocks
        by_row = [blocks[:-1], (), (1,), (1, 1)] if self.target.scheme.group_size is None else []
        by_block = [] if leading else [(rows, 1, groups, 1)]  # ModelOpt's form.
        _require(self.scales, self._scale_dtypes, self._as_stored(blocks), *by_row, *by_block)
        if self.zeros and self.target.scheme.has_zeros:
            is_packed = self.zeros.dtype == "I32"
            shape = (*leading, -(-rows // 8), groups) if is_packed else tuple(self.scales.shape)
            _require(self.zeros, ("I32", "I8"), shape)

    def _as_stored(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed else shape


class Nvfp4(Compressed):
    """compressed-tensors' NVFP4: a group's scale is in FP8, and is divided by the tensor's."""

    _scale_dtypes = ("F8_E4M3",)
    _combine: ClassVar[np.ufunc] = np.divide

    def _read_scales(self) -> Array:
        assert self.tensor_scale
        with np.errstate(all="ignore"):
            scales = self._combine(super()._read_scales(), read_tensor(self.tensor_scale), dtype=np.float32)
        return _finite(scales, self.tensor_scale)

    def _check(self) -> None:
        assert self.tensor_scale
        if self.target.scheme != NVFP4:
            raise StartupError(
                f"Tensor {self.codes.name!r} is NVFP4, but config.json gives it another scheme."
            )
        _require(self.tensor_scale, FLOAT_DTYPES, (1,), ())
        super()._check()


class ModelOptNvfp4(Nvfp4):
    """ModelOpt's NVFP4, where the two scales are multiplied."""

    _combine = np.multiply


class GptqV2(Encoding):
    """GPTQ: the weight is transposed, and a word holds the unsigned codes of consecutive inputs."""

    _zeros_offset: ClassVar[int] = 0  # What was subtracted from each word of zero points.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape[1], self.codes.shape[0] * 32 // jax.dtypes.itemsize_bits(
            self.target.scheme.code
        )

    def read(self) -> Quantized:
        code, depth, zeros = self.target.scheme.code, self.shape[-1], None
        in_order = np.arange(depth) // (self.target.scheme.group_size or depth)
        if self.column_groups and not np.array_equal(read_tensor(self.column_groups), in_order):
            raise StartupError(
                f"Tensor {self.column_groups.name!r} puts columns in activation order, "
                "which Tercet does not support."
            )
        if self.zeros and self.scheme.has_zeros:  # Otherwise all are half of the codes' range.
            words = read_tensor(self.zeros).view(np.uint32) + np.uint32(self._zeros_offset)
            zeros = self._by_group((_nibbles(words).T.view(np.int8) - 8) * ZERO_POINT_STEPS)
        codes = _signed_codes(np.ascontiguousarray(read_tensor(self.codes).T), code)
        return Quantized(codes.view(code), self._by_group(self._read_scales().T), zeros)

    def _check(self) -> None:
        outputs, groups = self._blocks
        _require(self.codes, ("I32",), tuple(self.codes.shape[:2]))
        _require(self.scales, FLOAT_DTYPES, (groups, outputs))
        if self.zeros and self.target.scheme.has_zeros:
            _require(self.zeros, ("I32",), (groups, outputs // 8))
        if self.column_groups:
            _require(self.column_groups, ("I32",), self.shape[-1:])


class Gptq(GptqV2):
    """GPTQ's first and usual layout, which stores each zero point less one."""

    _zeros_offset = 0x11111111


class Awq(Encoding):
    """AWQ: the weight is transposed, and a word holds the unsigned codes of eight outputs."""

    @property
    def shape(self) -> tuple[int, ...]:
        return 8 * self.codes.shape[1], self.codes.shape[0]

    def read(self) -> Quantized:
        def by_output(stored: StoredTensor) -> Array:
            nibbles = _nibbles(read_tensor(stored)).reshape(stored.shape[0], -1, 8)
            return nibbles[:, :, _AWQ_PLACES].reshape(stored.shape[0], -1).T

        assert self.zeros
        codes = np.ascontiguousarray(by_output(self.codes) ^ 8).view(INT4)
        zeros = (by_output(self.zeros).view(np.int8) - 8) * ZERO_POINT_STEPS
        return Quantized(codes, self._by_group(self._read_scales().T), self._by_group(zeros))

    def _check(self) -> None:
        assert self.zeros
        outputs, groups = self._blocks
        _require(self.codes, ("I32",), tuple(self.codes.shape[:2]))
        _require(self.scales, FLOAT_DTYPES, (groups, outputs))
        _require(self.zeros, ("I32",), (groups, outputs // 8))


class Mxfp4Experts(Encoding):
    """gpt-oss's MXFP4 experts, stored as [experts, N, K / 32, 16] bytes."""

    @property
    def is_transposed(self) -> bool:
        return True

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-2], 32 * self.codes.shape[-2]

    def read(self) -> Quantized:
        return Quantized(
            _nibbles(read_tensor(self.codes)).reshape(self.shape).view(FLOAT4), self._read_scales()
        )

    def _check(self) -> None:
        experts, outputs, groups = [*self.codes.shape, 1][:3]
        _require(self.codes, ("U8",), (experts, outputs, groups, 16))
        _require(self.scales, _EXPONENTS, (experts, outputs, groups))


def _finite(scales: Array, stored: StoredTensor) -> Array:
    if not np.isfinite(scales).all():
        raise StartupError(f"Tensor {stored.name!r} has a scale that is not finite.")
    return scales


def _signed_codes(words: Array, code: np.dtype[Any]) -> Array:
    """Unpack codes that were stored with half of their range added, each into a byte."""
    return _nibbles(words) ^ 8 if code == INT4 else words.view(np.uint8) ^ 128


def _nibbles(words: Array) -> Array:
    """Unpack each 4 bits into a byte along the last axis, lowest bits first."""
    pairs = np.ascontiguousarray(words).view(np.uint8).astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def _require(stored: StoredTensor, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> None:
    if stored.dtype not in dtypes or tuple(stored.shape) not in shapes:
        raise StartupError(
            f"Tensor {stored.name!r} is {stored.dtype} {stored.shape}, but by config.json and the weight's "
            f"shape it must be {' or '.join(dtypes)} {list(shapes[0])}."
        )
