"""This package's use of torch's private modules. All of it only saves time.

Most is work that every child would repeat, done once in the fork server. None of it compiles a
graph, which would touch the card and fix settings that a case may still change.
"""

from __future__ import annotations

import importlib
import os
import pkgutil
import threading
from collections.abc import Callable
from contextlib import suppress

_PATTERNS = "torch._inductor.fx_passes.serialized_patterns"
# What a first compilation imports.
_MODULES = (
    "torch._inductor.compile_fx",
    "sympy.physics.units",
    "sympy.tensor.tensor",
    "torch.distributed.tensor.experimental",
    "torch.export._trace",
    "torch.fx.experimental.validator",
    "torch._dynamo.backends.debugging",
    "torch._inductor.choices",
    "torch._inductor.codegen.cpp",
    "torch._inductor.codegen.cpp_wrapper_cpu_array_ref",
    "torch._inductor.codegen.cpp_wrapper_gpu",
    "torch._inductor.codegen.cuda_combined_scheduling",
    "torch._inductor.codegen.halide",
    "torch._inductor.codegen.mps",
    "torch._inductor.codegen.pallas",
    "torch._inductor.codegen.triton",
    "torch._inductor.codegen.wrapper",
    "torch._inductor.codegen.wrapper_fxir",
    "torch._inductor.fx_passes.fuse_attention",
    "torch._inductor.fx_passes.mkldnn_fusion",
    "torch._inductor.fx_passes.pad_mm",
    "torch._inductor.runtime.triton_heuristics",
    "torch._inductor.scheduler",
)
# Each hashes a library's files, and remembers the answer. Every Triton kernel's key has both.
_FINGERPRINTS = (
    "torch._inductor.runtime.triton_compat:triton_key",
    "torch._inductor.codecache:torch_key",
)
_CARD_PROPERTIES = "torch._dynamo.device_interface:caching_worker_device_properties"


def import_dynamo() -> None:
    importlib.import_module("torch._dynamo")


def import_compiler() -> None:
    for name in _MODULES:
        with suppress(ImportError):
            importlib.import_module(name)
    with suppress(ImportError):
        for module in pkgutil.iter_modules(importlib.import_module(_PATTERNS).__path__):
            importlib.import_module(f"{_PATTERNS}.{module.name}")


def forget_card_properties() -> None:
    """Dynamo keeps them for Inductor, which must get the real objects."""
    with suppress(ImportError, AttributeError):
        pkgutil.resolve_name(_CARD_PROPERTIES).clear()


def fingerprint_libraries() -> None:
    for name in _FINGERPRINTS:
        with suppress(Exception):
            pkgutil.resolve_name(name)()


def probe_instruction_sets() -> None:
    pkgutil.resolve_name("torch._inductor.cpu_vec_isa:pick_vec_isa")()


def precompile_header() -> None:
    """Queuing a C++ kernel builds the header that all share. The kernel is never asked for."""
    cache = pkgutil.resolve_name("torch._inductor.codecache:CppPythonBindingsCodeCache")
    cache.load_pybinding_async(["float*"], 'extern "C" void kernel(float* out) {}')


def follow_cores(cores: Callable[[], int]) -> None:
    """Have Inductor ask before each kernel how many it may compile at once."""
    try:
        module = importlib.import_module("torch._inductor.async_compile")
        configured = module.get_compile_threads
    except (ImportError, AttributeError):
        return
    pid, lock = os.getpid(), threading.Lock()

    def compile_threads() -> int:
        if os.getpid() != pid:
            return int(configured())
        with lock:
            return cores()

    vars(module)["get_compile_threads"] = compile_threads
