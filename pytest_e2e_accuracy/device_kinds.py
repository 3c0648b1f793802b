"""What differs between kinds of device. A vendor's module adds its own with `register`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tool:
    """Something that Inductor needs on this kind. It is there if any one of its signs is."""

    name: str
    remedy: str
    """What to install, as a command to the reader."""
    programs: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    distributions: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    """Of the environment. They say that the user has it in a place of their own."""
    headers: tuple[str, ...] = ()
    """The host's compiler must find them all, with Python's folder on its path."""


@dataclass(frozen=True)
class DeviceKind:
    out_of_memory: tuple[str, ...] = ()
    """Parts of the text of a `RuntimeError` that means a full card."""
    lost: tuple[str, ...] = ()
    """The same for a card that this process can no longer use. The case runs again, alone."""
    faults: tuple[str, ...] = ()
    """The same for a kernel's fault, which a card tells of at some later call."""
    variables: str = ""
    """A regular expression for the environment variables that belong in a run's results."""
    is_integrated: bool = False
    """Its memory is the host's. Without this, each card's properties tell."""
    counts_late: bool = False
    """Its cards can be counted only once its runtime has started."""
    host_compiler: str = ""
    """`C` or `C++`, if Inductor calls one."""
    tools: tuple[Tool, ...] = ()


_PYTHON_HEADERS = Tool(
    "Python.h", "install Python's headers, as in python3-dev", headers=("Python.h",)
)
_OPENMP = Tool("omp.h", "install OpenMP for that compiler, as in libomp-dev", headers=("omp.h",))
_TRITON = Tool("Triton", "install the build of triton that your torch names", modules=("triton",))

KINDS = {
    "cpu": DeviceKind(
        out_of_memory=("out of memory", "can't allocate memory"),
        variables=r"(ONEDNN|DNNL|OMP|KMP)_\w+|ATEN_CPU_CAPABILITY|MKL_NUM_THREADS|MKL_CBWR",
        host_compiler="C++",
        tools=(_PYTHON_HEADERS, _OPENMP),
    ),
    "cuda": DeviceKind(
        out_of_memory=("_ALLOC_FAILED",),
        lost=("busy or unavailable", "unspecified launch failure"),
        faults=("CUDA error", "HIP error", "CUBLAS_STATUS"),
        variables=r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING"
        r"|CUBLAS_WORKSPACE_CONFIG|NVIDIA_TF32_OVERRIDE",
        host_compiler="C",  # For Triton's launchers.
        tools=(_TRITON, _PYTHON_HEADERS),
    ),
    "xpu": DeviceKind(
        out_of_memory=("OUT_OF_DEVICE_MEMORY", "OUT_OF_HOST_MEMORY", "OUT_OF_RESOURCES"),
        lost=("DEVICE_LOST", "device lost"),
        faults=("XPU error", "UR_RESULT_ERROR", "Native API failed"),
        variables=r"(SYCL|IGC|UR|ZE)_\w+|NEO\w*|ONEAPI_DEVICE_SELECTOR"
        r"|OverrideDefaultFP64Settings|PYTORCH_ENABLE_XPU_FALLBACK",
        counts_late=True,  # Until then torch ignores ONEAPI_DEVICE_SELECTOR.
        host_compiler="C++",
        tools=(
            _TRITON,
            _PYTHON_HEADERS,
            Tool(
                "sycl.hpp",
                "pip install intel-sycl-rt, or source oneAPI's setvars.sh",
                programs=("icpx", "dpclang"),
                distributions=("intel-sycl-rt",),
                variables=("ONEAPI_ROOT",),
            ),
            Tool(
                "ze_api.h",
                "install Level Zero's headers, as in libze-dev, or set ZE_PATH",
                variables=("ZE_PATH", "LEVEL_ZERO_V1_SDK_PATH"),
                headers=("level_zero/ze_api.h",),
            ),
            Tool("ocloc", "install intel-ocloc", programs=("ocloc",)),
        ),
    ),
    "mps": DeviceKind(variables=r"PYTORCH_MPS_\w+|PYTORCH_ENABLE_MPS_FALLBACK", is_integrated=True),
}


def register(device_type: str, kind: DeviceKind) -> None:
    """Call it on import, in a module that `--e2e-import` names."""
    for name in ("out_of_memory", "lost", "faults"):
        texts = getattr(kind, name)
        if isinstance(texts, str) or not all(texts):
            raise ValueError(f"{name} must be a tuple of texts, none empty, and not {texts!r}")
    KINDS[device_type] = kind


def kind_of(device_type: str) -> DeviceKind:
    return KINDS.get(device_type, DeviceKind())
