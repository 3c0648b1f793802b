"""A device of another make, written in Python: `toy`. It has no float64 and little memory, and
complains in the words of Intel's runtime. `TOY_*` variables give it faults."""

import os
import signal
import types
import weakref
from pathlib import Path

import torch
from torch.utils import _pytree, backend_registration

from pytest_e2e_accuracy.device_kinds import DeviceKind, register

FULL = "Native API failed. Native API returns: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"
LOST = "the toy has wandered off"
MEMORY = int(os.environ.get("TOY_MEMORY", 8 * 2**30))
FAULT, _, FAULTY = os.environ.get("TOY_FAULT", "").partition(":")


class Memory:
    used, limit = int(os.environ.get("TOY_USED", 0)), MEMORY

    @classmethod
    def take(cls, storage):
        if vars(storage).get("is_counted"):
            return
        if cls.used + storage.nbytes() > cls.limit:
            raise RuntimeError(FULL)
        vars(storage)["is_counted"] = True
        cls.used += storage.nbytes()
        weakref.finalize(storage, cls.give_back, storage.nbytes())

    @classmethod
    def give_back(cls, size):
        cls.used -= size

    @classmethod
    def hold_to(cls, fraction):
        cls.limit = fraction * MEMORY


class Toy(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64:
            raise RuntimeError("Required aspect fp64 is not supported on the device")
        Memory.take(host.untyped_storage())
        layout = host.shape, host.stride(), host.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device="toy:0")
        self.host = host
        return self

    def tolist(self):
        return self.host.tolist()

    def __repr__(self):
        return f"Toy({self.host})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return compute(operator, *args, **(kwargs or {}))


def compute(operator, *args, **kwargs):
    wrappers = {
        id(leaf.host): leaf for leaf in _pytree.tree_leaves((args, kwargs)) if _is_toy(leaf)
    }
    stays = (kwargs.get("device") or torch.device("toy")).type == "toy"
    host_args, host_kwargs = _pytree.tree_map(_on_the_host, (args, kwargs))
    result = operator(*host_args, **host_kwargs)
    if operator.__name__.partition(".")[0] == FAULTY:
        result = _spoilt(result)
    if operator._schema.is_mutable:
        return _pytree.tree_map(lambda leaf: wrappers.get(id(leaf), leaf), result)
    return _pytree.tree_map_only(torch.Tensor, Toy, result) if stays else result


def _is_toy(value):
    return isinstance(value, Toy)


def _on_the_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.host if _is_toy(value) else value


def _spoilt(result):
    if FAULT == "missing":
        raise NotImplementedError(f"the toy has no {FAULTY}")
    if FAULT == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if FAULT in ("lost", "full"):
        if (marker := Path(os.environ["TOY_MARKER"])).exists():
            return result
        marker.touch()
        raise RuntimeError(LOST if FAULT == "lost" else FULL)
    return result * 1.05


def _copy(source, target, non_blocking=False):
    _on_the_host(target).copy_(_on_the_host(source))
    return target


runtime = types.ModuleType("torch.toy")
vars(runtime).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    manual_seed_all=lambda seed: None,
    get_amp_supported_dtype=lambda: [
        torch.float16,
        torch.bfloat16,
    ],  # Autocast asks, even when it is off.
    get_device_properties=lambda index: types.SimpleNamespace(name="Toy", total_memory=MEMORY),
    set_per_process_memory_fraction=Memory.hold_to,
)
backend_registration._setup_privateuseone_for_python_backend("toy", runtime)
kernels = torch.library.Library("aten", "IMPL")
kernels.impl("_copy_from", _copy, "PrivateUse1")
for packet in (torch.ops.aten.empty, torch.ops.aten.empty_strided, torch.ops.aten.arange):
    for name in {"memory_format", "default", "start", "start_step"} & set(packet.overloads()):
        made = getattr(packet, name)
        if torch._C._dispatch_has_kernel(made.name()):
            kernels.impl(made, lambda *a, made=made, **k: compute(made, *a, **k), "PrivateUse1")
register("toy", DeviceKind(lost=(LOST,), variables="TOY_MEMORY"))
