"""Records a weight load plan, by running vLLM's loader on empty tensors and noting what it copies where.

The weights can then go to their devices one by one, and the host never holds the whole model.
"""

import logging
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tercet_common.errors import StartupError
from tercet_runtime.checkpoint_tensors import StoredTensor, Tensors, read_tensors
from tercet_runtime.vllm_bridge.torch_arrays import as_array, as_tensor
from tercet_runtime.weight_load_plan import ParameterPlan, StridedView, TensorCopy

logger = logging.getLogger(__name__)

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "I32": torch.int32,
    "I64": torch.int64,
}
_aten = torch.ops.aten


class _NeedsValuesError(Exception):
    pass


class LoadRecorder(TorchDispatchMode):  # type: ignore[misc]
    """A context in which copies from `read`'s tensors to parameters are recorded instead of made.

    Any other use of their values ends the block early, and leaves the module unusable. With `only_quantized`,
    only quantized weights are recorded, and the loader really loads the other tensors.
    """

    def __init__(self, module: torch.nn.Module, tensors: Tensors, *, only_quantized: bool = False) -> None:
        super().__init__()
        self._only_quantized = only_quantized
        self._filled: set[int] = set()  # The parameters whose values have been used.
        self._module = module
        self._tensors = tensors
        self._buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self._obstacle: str | None = None
        self._has_skipped_a_clone = False
        # These are keyed by the address of a tensor's storage.
        self._sources: dict[int, tuple[str, weakref.ref[torch.UntypedStorage]]] = {}
        self._copies: dict[int, list[TensorCopy]] = defaultdict(list)
        self._parameters = {_address(each): name for name, each in module.named_parameters()}

    def __exit__(self, *failure: Any) -> bool:
        super().__exit__(*failure)
        if failure[0] and issubclass(failure[0], Exception) and self._has_skipped_a_clone:
            self._obstacle = self._obstacle or "a tensor that it lays out anew"
        return self._obstacle is not None

    def read(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the tensors for `load_weights`. Those being recorded have memory that is never touched."""
        plain = read_tensors({name: stored for name, stored in self._tensors.items() if not stored.encoding})
        for name, stored in self._tensors.items():
            if self._only_quantized and not stored.encoding:
                yield name, as_tensor(next(plain)[1])
                continue
            tensor = torch.empty(stored.shape, dtype=_dtype_of(stored) or torch.int8)
            self._sources[_address(tensor)] = name, weakref.ref(tensor.untyped_storage())
            yield name, tensor.mT if stored.encoding and stored.encoding.is_transposed else tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten.copy_.default and self._note_copy(*args[:2]):
            return args[0]
        is_zeroing = func is _aten.zero_.default or (func is _aten.fill_.Scalar and args[1] == 0)
        if is_zeroing and self._is_blank(args[0]):
            return args[0]
        if func is _aten.clone.default and self._source_of(args[0]):
            self._has_skipped_a_clone = True
            return args[0].view(args[0].shape)  # The recorded copy will change the layout instead.
        for operand in () if func.is_view else tree_leaves((args, kwargs)):
            if isinstance(operand, torch.Tensor) and (name := self._name_of(operand)):
                if self._only_quantized and not (
                    self._source_of(operand) or self._copies.get(_address(operand))
                ):
                    self._filled.add(_address(operand))
                    continue
                self._obstacle = name
                raise _NeedsValuesError(name)
        return func(*args, **kwargs or {})

    def parameter_plans(self) -> dict[str, ParameterPlan] | None:
        """Return the copies for every name of each parameter, or None if loading takes more than copies."""
        named = dict(self._module.named_parameters(remove_duplicate=False))
        uncopied = (name for name, each in named.items() if not self._copies.get(_address(each)))
        changed_buffers = (
            name
            for name, buffer in self._module.named_buffers()
            if name not in self._buffers
            or self._source_of(buffer)
            or not torch.equal(buffer, self._buffers[name])
        )
        if obstacle := self._obstacle or next(uncopied, None) or next(changed_buffers, None):
            logger.info(
                "vLLM does more than copy to load %s, so every start imports it and loads the model whole",
                obstacle,
            )
            return None
        return {name: self._parameter_plan(each) for name, each in named.items()}

    def quantized_parameter_plans(self) -> dict[str, ParameterPlan]:
        """Return the copies for the parameters that `only_quantized` has left unfilled."""
        named = self._module.named_parameters(remove_duplicate=False)
        copied = {name: each for name, each in named if self._copies.get(_address(each))}
        mixed = (name for name, each in copied.items() if _address(each) in self._filled)
        if obstacle := self._obstacle or next(mixed, None):
            raise StartupError(f"vLLM does more than copy to load {obstacle}, so it cannot stay quantized.")
        return {name: self._parameter_plan(each) for name, each in copied.items()}

    def _parameter_plan(self, parameter: torch.nn.Parameter) -> ParameterPlan:
        return ParameterPlan(
            tuple(parameter.shape), as_array(parameter).dtype, self._copies[_address(parameter)]
        )

    def _note_copy(self, destination: torch.Tensor, source: torch.Tensor) -> bool:
        name = self._source_of(source)
        if not name or source.dtype != _dtype_of(self._tensors[name]):
            return False
        if _address(destination) not in self._parameters or source.shape != destination.shape:
            return False
        self._copies[_address(destination)].append(TensorCopy(name, _view(source), _view(destination)))
        return True

    def _is_blank(self, part: torch.Tensor) -> bool:
        """Whether this is a part of a parameter beyond all copies to it, such as a vocabulary's padding."""
        ends = [copy.destination.end for copy in self._copies.get(_address(part), ())]
        is_noted = bool(ends) if self._only_quantized else _address(part) in self._parameters
        return is_noted and part.storage_offset() >= max(ends, default=0)

    def _name_of(self, tensor: torch.Tensor) -> str | None:
        return self._source_of(tensor) or self._parameters.get(_address(tensor)) if tensor.numel() else None

    def _source_of(self, tensor: torch.Tensor) -> str | None:
        name, storage = self._sources.get(_address(tensor), (None, lambda: None))
        return name if storage() is not None else None  # A freed tensor's address may be reused.


def _dtype_of(stored: StoredTensor) -> torch.dtype | None:
    return torch.bfloat16 if stored.encoding else _DTYPES.get(stored.dtype)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _view(tensor: torch.Tensor) -> StridedView:
    return StridedView(tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
