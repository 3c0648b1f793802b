"""Writes the script that runs one kernel alone."""

from __future__ import annotations

from pathlib import Path

import torch

from pytest_e2e_accuracy.triage import bounds
from pytest_e2e_accuracy.triage.kernels.recording import GUARD_BYTE, GUARD_BYTES, Call
from pytest_e2e_accuracy.triage.kernels.replay import Sighting
from pytest_e2e_accuracy.triage.repro.script import PREAMBLE, STARTED, WRONG

NAME = "kernel_repro.py"
_CPP_LAUNCH = "    kernel(*arguments)"
_TRITON_LAUNCH = """\
    import triton
    from torch._dynamo.device_interface import get_interface_for_device

    def is_chosen(launcher):
        return all(getattr(launcher.config, name) == value for name, value in LAUNCH.items())

    chosen = [launcher for launcher in kernel.launchers if is_chosen(launcher)][:1]
    if LAUNCH:  # The autotuner might choose otherwise this time.
        config = triton.Config(**LAUNCH)
        kernel.launchers = chosen or [kernel._precompile_config(config).make_launcher()]
    device = next(torch.device(name) for name in data["devices"] if name not in (None, "cpu"))
    interface = get_interface_for_device(device.type)
    with interface.device(device.index):
        kernel.run(*arguments, stream=interface.get_raw_stream(device.index))
        interface.synchronize()"""
_SCRIPT = '''\
"""Runs one generated kernel alone. Exits 0 only if it is right.

The source below is fixed: if the fault is in it, and not in the compiler under it, mend it here.
"""

{preamble}
from torch._inductor.async_compile import AsyncCompile

torch._inductor.config.compile_threads = 1
async_compile = AsyncCompile()
{definition}
async_compile.wait(globals())
kernel = {name}
LAUNCH = {launch!r}
GUARD_BYTES, GUARD_BYTE = {guard_bytes}, {guard_byte:#x}


{excess}

def place(tensor, device):
    """A copy on the device, and the known bytes that follow it. Outputs are saved as shapes."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    used = max(span, 0) * tensor.element_size()
    memory = torch.full((used + GUARD_BYTES,), GUARD_BYTE, dtype=torch.uint8, device=device)
    flat = memory[:used].view(tensor.dtype)
    if not tensor.is_meta:
        flat.copy_(tensor.as_strided(flat.shape, (1,)))
    return flat.as_strided(tensor.shape, tensor.stride()), memory[used:]


def main():
    data = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
    tensors, guards = {{}}, {{}}
    for name, value, device in zip(data["names"], data["arguments"], data["devices"]):
        if device is not None and name not in tensors:
            tensors[name], guards[name] = place(value, device)
    arguments = [tensors.get(name, value) for name, value in zip(data["names"], data["arguments"])]
    print({started!r}, flush=True)
{run}
    wrong = [f"it wrote past the end of {{n}}" for n in guards if (guards[n] != GUARD_BYTE).any()]
    for name, expected in data["expected"].items():
        result = tensors[name].double().sum(-1) if expected["partial_sums"] else tensors[name]
        if (times := excess(result, expected)) > 1:
            wrong.append(f"{{name}} is {{times:.3g}} times further off than allowed")
    sys.exit({wrong!r} + "; ".join(wrong) if wrong else 0)


if __name__ == "__main__":
    main()
'''


def write(folder: Path, call: Call, wrong: Sighting | None = None) -> str:
    folder.mkdir(exist_ok=True)
    expected = {}
    if wrong is not None and wrong.expected is not None:
        limits = bounds.with_margin(wrong.expected, wrong.excess or 1.0)
        expected[wrong.buffer] = {**limits, "partial_sums": wrong.content.partial_sums}
    data = {"names": call.buffers, "arguments": call.before, "devices": call.devices}
    path = folder / NAME
    torch.save({**data, "expected": expected}, path.with_suffix(".pt"))
    text = _SCRIPT.format(
        preamble=PREAMBLE,
        definition=call.kernel.definition,
        name=call.kernel.name,
        launch=call.launch,
        guard_bytes=GUARD_BYTES,
        guard_byte=GUARD_BYTE,
        excess=bounds.excess_source(),
        started=STARTED,
        run=_CPP_LAUNCH if call.kernel.language == "cpp" else _TRITON_LAUNCH,
        wrong=WRONG,
    )
    path.write_text(text, encoding="utf-8")
    return str(path)
