"""Says which of the given models the installed torch really gets wrong, using none of our code.

Run as `python plain_torch.py FILE:BACKEND ...`. It prints the names of those that have their bug.
"""

import copy
import importlib.util
import os
import sys
from pathlib import Path

import torch
import torch._inductor.compile_fx


def observe(model, forward, inputs, training):
    with torch.set_grad_enabled(training):
        output = forward(*inputs)
        if training:
            output.square().sum().backward()
    gradients = [parameter.grad for parameter in model.parameters()] if training else []
    return [output, *gradients, *model.buffers()]


def is_right(path, backend):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    source = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(source)
    model, inputs = source.build()
    twin = copy.deepcopy(model)
    eager = observe(model, model, inputs, source.TRAINING)
    compiled = observe(twin, torch.compile(twin, backend=backend), inputs, source.TRAINING)
    return all(torch.allclose(a, b, atol=1e-3) for a, b in zip(eager, compiled, strict=True))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch._inductor.config.compile_threads = 1
    for argument in sys.argv[1:]:
        file, _, backend = argument.rpartition(":")
        if not (pid := os.fork()):
            code = 0 if is_right(Path(file), backend) else 3
            torch._dynamo.reset()  # Frees memory, which is when damage to it shows.
            sys.exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code == 1:
            sys.exit(f"{file} could not be tried")
        if code:
            print(Path(file).stem, flush=True)
