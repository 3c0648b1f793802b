"""Private copies of a model and its inputs, on a device and in a dtype."""

from __future__ import annotations

import copy
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.model import quantised
from pytest_e2e_accuracy.checker.model.block_masks import block_tables
from pytest_e2e_accuracy.checker.model.tensors import distinct_tensors, named_tensors
from pytest_e2e_accuracy.checker.model.traits import Place, storage_address
from pytest_e2e_accuracy.torch_compat import dynamo, operators, precompiled

T = TypeVar("T")
Memo = dict[int, Any]


@runs_their_code
def convert(tensor: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    """A copy that keeps the strides and the dynamic marks, which both decide what is compiled."""
    if quantised.is_packed(tensor):
        packed: Tensor = quantised.copy_packed(tensor, device, dtype)
        return packed
    if dtype == torch.float64 and tensor.is_complex():
        dtype = torch.complex128
    elif dtype is None or not tensor.is_floating_point() or quantised.is_float8(tensor):
        dtype = tensor.dtype
    source = tensor.detach()
    if source.layout == torch.strided and not source.is_contiguous() and not _overlaps(source):
        result = torch.empty_strided(source.shape, source.stride(), dtype=dtype, device=device)
        result.copy_(source)
    else:
        # Converting on the card is far quicker, and one call to `to` would do it on the CPU.
        on_card = source if device.type == "cpu" else source.to(device)
        stays = on_card is source and source.device.type == device.type
        result = on_card.to(dtype, copy=stays).to(device)
    return _with_marks(result, tensor)


@runs_their_code
def copy_inputs(inputs: T, device: torch.device, dtype: torch.dtype | None) -> T:
    """Inputs that share memory, with each other or by expansion, do so in the copy too."""
    groups: dict[tuple[int, torch.dtype] | int, dict[int, Tensor]] = defaultdict(dict)
    for _, tensor in named_tensors(inputs):
        has_memory = tensor.layout == torch.strided and tensor.numel() and not tensor.is_nested
        has_memory = has_memory and not quantised.is_packed(tensor)
        place = (tensor.untyped_storage().data_ptr(), tensor.dtype) if has_memory else id(tensor)
        groups[place][id(tensor)] = tensor
    memo: Memo = {}
    for place, group in groups.items():
        first = next(iter(group.values()))
        if isinstance(place, int) or (len(group) == 1 and not _overlaps(first)):
            memo[id(first)] = convert(first, device, dtype)
            continue
        whole = convert(_whole_storage(first), device, dtype)
        for key, tensor in group.items():
            memo[key] = _with_marks(_view_as(whole, tensor).detach(), tensor)
    return copy.deepcopy(inputs, memo)


@runs_their_code
def attached_copies(leaves: T) -> T:
    """Copies that lead back to the leaves. Those that share memory still do.

    The gradient of a shared element goes to the last leaf that has it.
    """
    memo: Memo = {id(leaf): leaf for leaf in distinct_tensors(leaves)}
    groups: dict[object, list[Tensor]] = defaultdict(list)
    wanted = [leaf for leaf in memo.values() if leaf.requires_grad and leaf.layout == torch.strided]
    for leaf in wanted:
        is_shared = any(_meet(leaf, other) for other in wanted if other is not leaf)
        groups[(storage_address(leaf), leaf.dtype) if is_shared else id(leaf)].append(leaf)
    for first, *others in groups.values():
        if not others:
            memo[id(first)] = convert(first, first.device, None).copy_(first)
            continue
        whole = _whole_storage(first).clone()
        for leaf in (first, *others):
            _view_as(whole, leaf).copy_(leaf)
        memo |= {id(leaf): _with_marks(_view_as(whole, leaf), leaf) for leaf in (first, *others)}
    return copy.deepcopy(leaves, memo)


@runs_their_code
def with_values(change: Callable[[Tensor], Tensor], inputs: T) -> T:
    """A copy on the host with other values, in which inputs that share memory still do."""
    twins = copy_inputs(inputs, torch.device("cpu"), None)
    addresses = Counter(map(storage_address, tensors := distinct_tensors(twins)))
    memo: Memo = {id(tensor): change(tensor) for tensor in tensors}
    for tensor in tensors:
        if (address := storage_address(tensor)) and addresses[address] > 1:
            memo[id(tensor)] = tensor if _overlaps(tensor) else tensor.copy_(memo[id(tensor)])
    return copy.deepcopy(twins, memo | {id(table): table for table in block_tables(twins)})


def _meet(one: Tensor, other: Tensor) -> bool:
    if not 0 < storage_address(one) == storage_address(other):
        return False
    return not (_overlaps(one) or _overlaps(other)) and Place.of(one).overlaps(Place.of(other))


def _whole_storage(tensor: Tensor) -> Tensor:
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.detach().as_strided((length,), (1,), 0)


def _view_as(whole: Tensor, like: Tensor) -> Tensor:
    return whole.as_strided(like.shape, like.stride(), like.storage_offset())


@runs_their_code
def copy_module(
    module: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None,
    given: Mapping[int, Tensor] | None = None,
) -> nn.Module:
    """As `deepcopy(module).to(device, dtype)`, without ever holding a third copy.

    `given` has the data, or the new parameters themselves, by the `id` of some weights.
    """
    tensors: Memo = {}
    for parameter in module.parameters():
        new = (given or {}).get(id(parameter))
        if not isinstance(new, nn.Parameter):
            data = convert(parameter, device, dtype) if new is None else new
            new = nn.Parameter(data, parameter.requires_grad)
        if not operators.wraps_tensors(parameter):  # Its attributes would be its old values.
            vars(new).update(vars(parameter))
        tensors[id(parameter)] = new
    for buffer in module.buffers():
        new = (given or {}).get(id(buffer))
        tensors[id(buffer)] = convert(buffer, device, dtype) if new is None else new
    # A tensor held as a plain attribute keeps its dtype under `to`, but must follow the device.
    attribute_dtype = dtype if dtype == torch.float64 else None
    for submodule in module.modules():
        for _, tensor in named_tensors(vars(submodule)):
            if id(tensor) not in tensors:
                tensors[id(tensor)] = convert(tensor, device, attribute_dtype)
    try:
        result = copy.deepcopy(module, memo := dict(tensors))
    except TypeError:
        result = copy.deepcopy(module, memo := tensors | _uncopyable(module, tensors))
    made = {id(submodule): submodule for submodule in result.modules()}
    for submodule in result.modules():
        # What is already compiled would stay bound to the original weights.
        vars(submodule).pop(precompiled.COMPILED_CALL, None)
        for name, value in vars(submodule).items():
            if isinstance(value, types.FunctionType) and value is not precompiled.uncompiled(value):
                vars(submodule)[name] = copy.deepcopy(precompiled.uncompiled(value), memo | made)
        _rebind_closures(vars(submodule), memo)
    return result


def _uncopyable(module: nn.Module, tensors: Memo) -> Memo:
    """Attributes such as a lock, a file or an imported module, which the copies then share."""
    shared = {}
    known = tensors | {id(submodule): submodule for submodule in module.modules()}
    for submodule in module.modules():
        for value in vars(submodule).values():
            if not can_copy(value, known):
                shared[id(value)] = value
    return shared


def can_copy(value: object, memo: Memo) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except TypeError:
        return False
    return True


def _rebind_closures(holder: Any, memo: Memo, depth: int = 1) -> None:
    """`deepcopy` leaves a lambda or a hook that uses `self` bound to the original model."""
    for name, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(value, dict | list) and depth:
            _rebind_closures(value, memo, depth - 1)
        elif isinstance(value, types.FunctionType) and value.__closure__:
            cells = tuple(_rebound(cell, memo) for cell in value.__closure__)
            if any(new is not old for new, old in zip(cells, value.__closure__, strict=True)):
                function = holder[name] = types.FunctionType(
                    value.__code__, value.__globals__, value.__name__, value.__defaults__, cells
                )
                function.__kwdefaults__ = value.__kwdefaults__
                vars(function).update(vars(value))


def _rebound(cell: types.CellType, memo: Memo) -> types.CellType:
    with suppress(ValueError, KeyError):  # An empty cell, or one that holds nothing of the model.
        return types.CellType(memo[id(cell.cell_contents)])
    return cell


def _with_marks(result: Tensor, original: Tensor) -> Tensor:
    vars(result).update(dynamo.marks_of(original))
    return result


def _overlaps(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
