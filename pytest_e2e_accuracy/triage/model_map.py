"""Says which submodule a graph node or an exception comes from."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import TypedDict

import torch
from torch import fx, nn

from pytest_e2e_accuracy.torch_compat import dynamo

_NOT_THE_MODEL = tuple(
    str(folder) + os.sep for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])
)


class Submodule(TypedDict):
    path: str
    kind: str
    source: str | None


class ModelMap:
    def __init__(self) -> None:
        self._paths: dict[int, str] = {}

    def learn(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}

    def stack(self, node: fx.Node) -> list[str]:
        """The paths of the modules around the node, outermost first."""
        return [self._paths[key] for key in dynamo.module_ids(node) if key in self._paths]

    def path(self, node: fx.Node) -> str | None:
        return next(reversed(self.stack(node)), None)

    @staticmethod
    def describe(model: nn.Module) -> list[Submodule]:
        """The model and its submodules, without mere containers, which are never called."""
        return [
            Submodule(path=path, kind=type(module).__name__, source=_source(module))
            for path, module in model.named_modules()
            if not path or type(module).forward is not nn.Module.forward
        ]


def place_error(error: BaseException) -> Submodule | None:
    """The innermost submodule that was running, and the innermost line of the model's own."""
    frames = list(traceback.walk_tb(error.__traceback__))
    owners = [frame.f_locals.get("self") for frame, _ in frames]
    modules = [owner for owner in owners if isinstance(owner, nn.Module)]
    if not modules:
        return None
    paths = {id(module): path for path, module in modules[0].named_modules()}
    module = next(module for module in reversed(modules) if id(module) in paths)
    lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames]
    inside = lines[next(n for n, owner in enumerate(owners) if owner is modules[0]) :]
    own = [line for line in inside if not line.startswith(_NOT_THE_MODEL)]
    source = own[-1] if own else _source(module)
    return Submodule(path=paths[id(module)], kind=type(module).__name__, source=source)


def is_within(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(outer + ".")


def common_ancestor(paths: Iterable[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _source(module: nn.Module) -> str | None:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else None
