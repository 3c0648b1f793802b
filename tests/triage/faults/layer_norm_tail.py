"""For `--e2e-import`: one layer-norm backward kernel leaves the end of a row out of its sum."""

import re
import weakref

from torch._inductor.codegen.wrapper import PythonWrapperCodegen

MARK = "planted fault"
_CPP_TAIL = re.compile(r"(sum_masked_reduce\(\w+, \w+), .*\);")
_TRITON_MASK = re.compile(r"tl\.where\(r0_mask(.*)")
_spoilt = weakref.WeakSet()
_define_kernel = PythonWrapperCodegen.define_kernel


def spoil(source):
    before, across_lanes, _ = source.partition("vec_reduce_all")
    if across_lanes and (tails := list(_CPP_TAIL.finditer(before))):
        tail = tails[-1]
        return source[: tail.start()] + f"{tail[1]}, 0);  // {MARK}" + source[tail.end() :]
    if "tl.sum(" in source:
        shorter = rf"tl.where((r0_index * 8 < r0_numel * 7)\1  # {MARK}"
        return _TRITON_MASK.sub(shorter, source, count=1)
    return source


def define_kernel(self, kernel_name, kernel_body, *args, **kwargs):
    if "native_layer_norm_backward" in kernel_name and self not in _spoilt:
        kernel_body = spoil(kernel_body)
        if MARK in kernel_body:
            _spoilt.add(self)
    return _define_kernel(self, kernel_name, kernel_body, *args, **kwargs)


PythonWrapperCodegen.define_kernel = define_kernel
