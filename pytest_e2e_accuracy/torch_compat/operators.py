"""Operators and tensors, below autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError, private

SOFTMAX_BACKWARD = torch.ops.aten._softmax_backward_data.default
CAST = torch.ops.aten._to_copy.default
SCALED_PRODUCT = torch.ops.aten._scaled_mm.default
MASKED_INDEX = torch.ops.aten._unsafe_masked_index.default
COPIES = ("_unsafe_view", "clone", "cat", "_local_scalar_dense")
_KEEPERS_OF_RANDOM_STATE = ("run_and_save_rng_state", "graphsafe_run_with_rng_state")
_DISABLE_MODES = "torch.utils._python_dispatch:_disable_current_modes"
_TREE_MAP = "torch.utils._pytree:tree_map"


class OperatorMode(TorchDispatchMode):
    """Sees each operator that really runs, and leaves compilation as it would be without it."""

    supports_higher_order_operators = True
    opens_subclasses = False
    """See the plain operators that a library's tensor subclass runs, in place of its own."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @runs_their_code
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self.opens_subclasses and any(map(is_foreign_subclass, types)):
            return NotImplemented
        if isinstance(func, torch._ops.OpOverload):
            return self.call(func, args, kwargs or {})
        # A draw that checkpointing is to repeat in backward is wrapped, with its operator first.
        if func.__name__ in _KEEPERS_OF_RANDOM_STATE:
            result = func(*args, **(kwargs or {}))
            drawn = result[1] if func.__name__ == "run_and_save_rng_state" else result
            self.saw(args[0], args[1:], kwargs or {}, drawn)
            return result
        return self.call_higher_order(func, args, kwargs or {})

    @runs_their_code
    def call_higher_order(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Such as flex attention. The operators inside it are out of reach."""
        return operator(*args, **kwargs)

    def saw(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        """An operator that ran out of reach of `call`."""

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def is_operator(target: object) -> bool:
    """One with a schema, unlike a higher-order operator or a function of Python's."""
    return isinstance(target, torch._ops.OpOverload)


def count_of_results(operator: Any) -> int:
    return len(operator._schema.returns)


@functools.cache
def operator_name(operator: Any) -> str:
    """The name without namespace or overload."""
    return str(operator._schema.name).partition("::")[2]


@functools.cache
def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def written_arguments(
    operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Iterator[Any]:
    named = named_arguments(operator, args, kwargs) if is_mutating(operator) else {}
    for argument in operator._schema.arguments if named else ():
        if argument.is_write and (value := named.get(argument.name)) is not None:
            yield from value if isinstance(value, list | tuple) else [value]


def named_arguments(
    operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names = (argument.name for argument in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def map_arguments(function: Callable[[Any], Any], args: Iterable[Any]) -> tuple[Any, ...]:
    """An operator's arguments nest no deeper than one list."""
    return tuple(
        [function(item) for item in arg] if isinstance(arg, list | tuple) else function(arg)
        for arg in args
    )


@contextmanager
def unfused_attention() -> Iterator[None]:
    """Attention as separate operators in the inputs' own dtype."""
    previous = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(previous)


def require_tensor_tools() -> None:
    """Ask before compiling: an error from inside would look like the case's own."""
    private(_DISABLE_MODES), private(_TREE_MAP)


def unobserved() -> AbstractContextManager[Any]:
    """Hides our own operators from the check's record of the compiled run."""
    hidden: AbstractContextManager[Any] = private(_DISABLE_MODES)()
    return hidden


def without_autocast() -> AbstractContextManager[Any]:
    """On every device."""
    disabled: AbstractContextManager[Any] = private("torch._C:_DisableAutocast")()
    return disabled


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Its own `flags` would also reset the switches for TF32."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def as_list(result: Any) -> list[Any]:
    """An operator's results, however many."""
    return list(result) if isinstance(result, list | tuple) else [result]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    return private(_TREE_MAP)(function, tree)


def leaves(tree: Any) -> list[Any]:
    return list(private("torch.utils._pytree:tree_leaves")(tree))


def has_floats(tree: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for leaf in leaves(tree))


def next_autograd_node() -> int:
    """The number that the next node of this thread will get."""
    return int(private("torch.autograd:_get_sequence_nr")())


def running_autograd_node() -> int | None:
    node = private("torch._C:_current_autograd_node")()
    return None if node is None else int(node._sequence_nr())


def is_in_backward() -> bool:
    return bool(private("torch._C:_current_graph_task_id")() != -1)


def hollow(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor whose storage has a size and no memory, so that any read fails."""
    storage = private("torch._C:_construct_storage_from_data_pointer")(0, device, like.nbytes)
    tensor = torch.empty(0, dtype=like.dtype, device=device)
    tensor.set_(storage, 0, like.shape, like.stride())
    with suppress(MovedApiError):  # CUDA builds can raise an error where others crash.
        forbid = private("torch._C:_set_storage_data_ptr_access_error_msg")
        forbid(storage._cdata, "a weight was read while it was off the card")
    return tensor


def drop_workspaces(device: torch.device) -> None:
    """cuBLAS keeps one for good, cut from a cached block of any size, which it then pins."""
    if device.type == "cuda":
        with suppress(MovedApiError):
            private("torch._C:_cuda_clearCublasWorkspaces")()


def wraps_tensors(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_foreign_subclass(kind: type) -> bool:
    """A wrapper of tensors that is none of torch's own, such as a nested or a sharded tensor."""
    return hasattr(kind, "__tensor_flatten__") and not kind.__module__.startswith("torch.")


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return any(getattr(module, name, None) for name in ("_forward_hooks", "_forward_pre_hooks"))


def register_weight(module: torch.nn.Module, name: str, tensor: Any) -> None:
    """`register_parameter` refuses a plain tensor, even one that requires a gradient."""
    module._parameters[name] = tensor


def without_memory(cls: Any, like: torch.Tensor, dtype: torch.dtype) -> Any:
    """An instance of a subclass of `Tensor` that has only a shape, strides and a device."""
    layout = like.shape, like.stride(), like.storage_offset()
    return torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=like.device)


@functools.cache
def computes(operator: Any) -> bool:
    """False for operators that only allocate, alias or draw."""
    name = operator_name(operator)
    return not (
        operator.is_view
        or torch.Tag.inplace_view in operator.tags
        or name in COPIES
        or "empty" in name
        or torch.Tag.nondeterministic_seeded in operator.tags
    )
