"""Inductor: what it does to a graph, and the code that it writes."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import fx

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError, private

_RANDOM = "torch._inductor.inductor_prims:random"
_COMPILE = "torch._inductor.compile_fx:compile_fx"
_LOWERING = "torch._inductor.graph:GraphLowering"
_PATTERNS = "torch._inductor.pattern_matcher"
_OBSERVER = "torch.fx.passes.graph_transform_observer:GraphTransformObserver"


@contextmanager
def watch_generated_code(on_code: Callable[[str], None]) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(MovedApiError):  # Then no code is kept as evidence.
            lowering = private("torch._inductor.graph:GraphLowering")
            stack.enter_context(
                mock.patch.object(lowering, "save_output_code", on_code, create=True)
            )
        yield


@contextmanager
def watch_generated_modules(
    on_module: Callable[[Any, Any], None],
    on_node: Callable[[Any, fx.Node, Any], None] = lambda lowering, node, result: None,
) -> Iterator[None]:
    """Show each `GraphLowering` with each node's IR, and then with the module that it made."""
    run_node = private(f"{_LOWERING}.run_node")
    compile_to_module = private(f"{_LOWERING}.compile_to_module")

    @runs_their_code
    def lower(self: Any, node: fx.Node) -> Any:
        result = run_node(self, node)
        on_node(self, node, result)
        return result

    @runs_their_code
    def generate(self: Any) -> Any:
        module = compile_to_module(self)
        on_module(self, module)
        return module

    with (
        mock.patch.object(private(_LOWERING), "run_node", lower),
        mock.patch.object(private(_LOWERING), "compile_to_module", generate),
    ):
        yield


@contextmanager
def watch_autotuning(on_choice: Callable[[int], None]) -> Iterator[None]:
    """Tell the number of candidates each time that Inductor chooses an operator's kernel."""
    selector = private("torch._inductor.select_algorithm:AlgorithmSelectorCache")
    select = selector.__call__

    @runs_their_code
    def tell_and_select(self: Any, name: str, choices: Any, *args: Any, **kwargs: Any) -> Any:
        on_choice(len(choices))
        return select(self, name, choices, *args, **kwargs)

    with mock.patch.object(selector, "__call__", tell_and_select):
        yield


@contextmanager
def watch_inductor_draws(on_graph: Callable[[torch.fx.Graph], None]) -> Iterator[None]:
    """Show each graph once Inductor has put in its own random operators."""
    try:
        joint_graph = private("torch._inductor.fx_passes.joint_graph")
        replace_random = private(f"{joint_graph.__name__}:replace_random_passes")
        private(_RANDOM), private(_COMPILE)
    except MovedApiError:  # Then no draw is replayed, and dropout gets a vanishing rate.
        yield
        return

    @runs_their_code
    def replace_and_show(module: torch.fx.GraphModule) -> Any:
        count = replace_random(module)
        on_graph(module.graph)
        return count

    with mock.patch.object(joint_graph, "replace_random_passes", replace_and_show):
        yield


@contextmanager
def cache_in(folder: str) -> Iterator[None]:
    with private("torch._inductor.runtime.cache_dir_utils:temporary_cache_dir")(folder):
        yield


def is_inductor_draw(node: torch.fx.Node) -> bool:
    return str(node.target) == "prims.inductor_random.default"


def inductor_random(size: tuple[int, ...], seed: torch.Tensor, distribution: str) -> torch.Tensor:
    """Gives the numbers that Inductor's kernels draw only once it is compiled by Inductor."""
    numbers: torch.Tensor = private(_RANDOM)(list(size), seed, distribution)
    return numbers


@runs_their_code
def compile_with_inductor(function: Callable[..., Any], *examples: torch.Tensor) -> Any:
    from torch.fx.experimental.proxy_tensor import make_fx

    return private(_COMPILE)(make_fx(function, tracing_mode="fake")(*examples), list(examples))


@runs_their_code
def package_and_load(program: torch.export.ExportedProgram, path: Path) -> Callable[..., Any]:
    private("torch._inductor:aoti_compile_and_package")(program, package_path=str(path))
    loaded: Callable[..., Any] = private("torch._inductor:aoti_load_package")(str(path))
    return loaded


def visible_outputs(graph: fx.GraphModule) -> list[Any]:
    """Without those that are only saved for backward."""
    output = graph.graph.output_node()
    results: Any = output.args[0]
    return [results[n] for n in output.meta.get("user_visible_output_idxs", range(len(results)))]


def frozen_weights(code: str) -> int:
    return len(set(re.findall(r"\b_frozen_param\d+", code)))


def template_kernels(code: str) -> int:
    """Products and convolutions that Inductor wrote itself."""
    triton = set(re.findall(r"\btriton_tem_\w+", code))
    return len(triton) + len(re.findall(r"inline void \w+micro_gemm\(", code))


def has_cpp_wrapper(code: str) -> bool:
    return "CppWrapperCodeCache" in code


@contextmanager
def watch_transformations(
    on_use: Callable[[str, str], None], on_moved: Callable[[str, MovedApiError], None]
) -> Iterator[None]:
    """Name each `pattern`, `pass`, `decomposition` and `lowering` as it is about to be used."""

    def announcing(kind: str, original: Any, name_of: Callable[..., str | None]) -> Any:
        @runs_their_code
        def announce(*args: Any, **kwargs: Any) -> Any:
            try:
                if name := name_of(*args):
                    on_use(kind, name)
            except MovedApiError as error:
                on_moved(kind, error)
            return original(*args, **kwargs)

        return announce

    points: list[tuple[str, str, str, Callable[..., str | None]]] = [
        ("pattern", f"{_PATTERNS}:ReplacementPatternEntry", "apply", _pattern_name),
        ("pattern", f"{_PATTERNS}:GraphPatternEntry", "apply", _pattern_name),
        ("pattern", f"{_PATTERNS}:LoweringPatternEntry", "apply", _pattern_name),
        ("pass", _OBSERVER, "apply_gm_pass", _pass_name),
        ("pass", _OBSERVER, "apply_graph_pass", _pass_name),
        ("decomposition", "torch.fx.experimental.proxy_tensor", "maybe_handle_decomp", _decomposed),
        ("lowering", _LOWERING, "run_node", _lowered),
    ]
    with ExitStack() as stack:
        for kind, owner, name, name_of in points:
            try:
                announce = announcing(kind, private(f"{owner}.{name}"), name_of)
                stack.enter_context(mock.patch.object(private(owner), name, announce))
            except MovedApiError as error:
                on_moved(kind, error)
        yield


def _decomposed(mode: Any, operator: Any, *_: Any) -> str | None:
    known = private("torch._inductor.decomposition:decompositions")
    return str(operator) if operator in known else None


def _lowered(graph: Any, node: fx.Node) -> str | None:
    operator = node.target
    if not isinstance(operator, torch._ops.OpOverload) or operator.is_view:
        return None
    return None if operator in private("torch._inductor.lowering:fallbacks") else str(operator)


def _pass_name(observer: Any, *_: Any) -> str | None:
    return getattr(observer, "passname", None)


def _pattern_name(entry: Any, *_: Any) -> str | None:
    function = getattr(entry, "handler", None)
    if function is None and inspect.isfunction(getattr(entry, "extra_check", None)):
        function = inspect.getclosurevars(entry.extra_check).nonlocals.get("search_fn")
    return getattr(function, "__name__", None)
