"""Makes a module of a function or a method, so that all that it uses can be copied and cast."""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.model.copying import can_copy
from pytest_e2e_accuracy.torch_compat import operators
from pytest_e2e_accuracy.torch_compat.precompiled import uncompiled

OWNER = "_owner"
"""A method's module. Keys leave this out, and so have the names that the module itself gives."""


class CallableModule(nn.Module):
    """Its members are the modules and tensors that the callable reaches, by variables' names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if inspect.isbuiltin(function) and isinstance(tensor := function.__self__, Tensor):
            function = types.MethodType(getattr(Tensor, function.__name__), tensor)
        self._holders: list[object] = []
        """All that leads to a member."""
        self._function: Callable[..., Any]
        vars(self)["_function"] = function
        self._adopt(function, OWNER, seen={})
        modules = list(self.children())
        self.training = not modules or any(module.training for module in modules)

    @runs_their_code
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A function is pickled by name, and finds the other process's own globals."""
        return type(self), (self._function,)

    def __deepcopy__(self, memo: dict[int, Any]) -> CallableModule:
        """`deepcopy` would leave a function bound to the originals."""
        held = set(map(id, self._holders))
        for holder in self._holders:
            if not isinstance(holder, nn.Module | Tensor | types.FunctionType):
                others = (part for _, part in _parts(holder, "") if id(part) not in held)
                memo |= {id(part): part for part in others if not can_copy(part, memo)}
        functions = [f for f in self._holders if isinstance(f, types.FunctionType)]
        compiled = [function for function in functions if uncompiled(function) is not function]
        functions = [function for function in functions if function not in compiled]
        for function in functions:
            # With its module's name, Dynamo would look the globals up in that module.
            scope = {k: v for k, v in function.__globals__.items() if k != "__name__"}
            cells = tuple(types.CellType() for _ in function.__closure__ or ())
            memo[id(function)] = types.FunctionType(function.__code__, scope, closure=cells)
        for function in compiled:
            memo[id(function)] = copy.deepcopy(uncompiled(function), memo)
        new = memo[id(self)] = object.__new__(type(self))
        vars(new).update(copy.deepcopy(vars(self), memo))

        def copied(value: Any) -> Any:
            return memo[id(value)] if id(value) in held else value

        for function in functions:
            twin = memo[id(function)]
            twin.__globals__.update({name: copied(value) for name, value in _globals(function)})
            twin.__defaults__ = tuple(map(copied, function.__defaults__ or ())) or None
            twin.__kwdefaults__ = {k: copied(v) for k, v in (function.__kwdefaults__ or {}).items()}
            for old, cell in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
                with suppress(ValueError):  # An empty cell.
                    cell.cell_contents = copied(old.cell_contents)
        return new

    def _adopt(self, value: object, name: str, seen: dict[int, bool]) -> bool:
        """Whether the value leads to a member."""
        if id(value) not in seen:
            seen[id(value)] = isinstance(value, nn.Module | Tensor)
            if isinstance(value, nn.Module | Tensor):
                self._register(value, name)
                for hook in _hooks(value):  # It may fill a dict that the function reads.
                    self._adopt(hook, name, seen)
            else:
                reached = [self._adopt(part, path, seen) for path, part in _parts(value, name)]
                seen[id(value)] = any(reached)
            self._holders += [value] * seen[id(value)]
        return seen[id(value)]

    def _register(self, value: nn.Module | Tensor, name: str) -> None:
        name = re.sub(r"\W", "_", name.removeprefix(f"{OWNER}."))
        while hasattr(self, name):
            name += "_"
        if isinstance(value, nn.Module):
            self.add_module(name, value)
        elif value.requires_grad:
            operators.register_weight(self, name, value)
        else:
            self.register_buffer(name, value)


def _parts(value: Any, name: str) -> Iterator[tuple[str, object]]:
    if (inner := uncompiled(value)) is not value:
        yield name, inner
    elif isinstance(value, types.FunctionType):
        code, defaults = value.__code__, value.__defaults__ or ()
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):
                yield variable, cell.cell_contents
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), defaults[::-1], strict=False)
        yield from (value.__kwdefaults__ or {}).items()
        # Another file's functions are a library's, and do not hold the model.
        for variable, used in _globals(value):
            inner = inspect.unwrap(used) if inspect.isfunction(used) else used
            if getattr(inner, "__globals__", value.__globals__) is value.__globals__:
                yield variable, used
    elif isinstance(value, types.MethodType):
        yield name, value.__self__
    elif isinstance(value, functools.partial):
        yield name, value.func
        yield from (*_parts(value.args, "argument"), *value.keywords.items())
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}.{key}", item) for key, item in items)
    elif not isinstance(value, type | types.ModuleType):
        yield from _parts(dict(getattr(value, "__dict__", {})), name)


def _globals(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    codes = [function.__code__]
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        names = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
        yield from ((n, function.__globals__[n]) for n in names if n in function.__globals__)


def _hooks(member: nn.Module | Tensor) -> Iterator[object]:
    for module in member.modules() if isinstance(member, nn.Module) else ():
        for name, hooks in vars(module).items():
            if name.endswith("_hooks") and isinstance(hooks, dict):
                yield from filter(inspect.isfunction, hooks.values())
