"""Writes the script that runs one kernel alone."""

from __future__ import annotations

from pathlib import Path

import torch

from pytest_e2e_accuracy.triage import bounds
from pytest_e2e_accuracy.triage.kernels.recording import GUARD_BYTE, GUARD_BYTES, Call
from pytest_e2e_accuracy.triage.kernels.replay import BufferValue
from pytest_e2e_accuracy.triage.repro.template import PREAMBLE, STARTED, WRONG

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
    device = next(arguments[n].device for n in data["homes"] if not arguments[n].is_cpu)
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

def place(arguments, homes):
    """Copy the tensors to their device, overlapping as they did, with known bytes after them."""
    spans, ends = {{}}, {{}}
    for n, (_, storage, start) in homes.items():
        tensor = arguments[n]
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        spans[n] = slice(start, start + (last + 1 if tensor.numel() else 0) * tensor.element_size())
        ends[storage] = max(ends.get(storage, 0), spans[n].stop)
    memories, guards = {{}}, {{}}
    for n, (device, storage, _) in homes.items():
        if storage not in memories:
            size = (ends[storage] + GUARD_BYTES,)
            memories[storage] = torch.full(size, GUARD_BYTE, dtype=torch.uint8, device=device)
            guards[n] = memories[storage][ends[storage] :]
        tensor = arguments[n]
        flat = memories[storage][spans[n]].view(tensor.dtype)
        if not tensor.is_meta:  # Outputs are saved as shapes alone.
            flat.copy_(tensor.as_strided(flat.shape, (1,)))
        arguments[n] = flat.as_strided(tensor.shape, tensor.stride())
    return guards


def main():
    data = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
    names, arguments = data["names"], data["arguments"]
    guards = place(arguments, data["homes"])
    print({started!r}, flush=True)
{run}
    overrun = [names[n] for n, guard in guards.items() if (guard != GUARD_BYTE).any()]
    wrong = [f"it wrote past the end of {{name}}" for name in overrun]
    for name, expected in data["expected"].items():
        result = arguments[names.index(name)]
        result = result.double().sum(-1) if expected["partial_sums"] else result
        if (times := excess(result, expected)) > 1:
            wrong.append(f"{{name}} is {{times:.3g}} times further off than allowed")
    sys.exit({wrong!r} + "; ".join(wrong) if wrong else 0)


if __name__ == "__main__":
    main()
'''


def write(folder: Path, call: Call, wrong: BufferValue | None = None) -> str:
    folder.mkdir(exist_ok=True)
    expected = {}
    if wrong is not None and wrong.expected is not None:
        expected[wrong.buffer] = {**wrong.expected, "partial_sums": wrong.content.partial_sums}
    data = {"names": call.buffers, "arguments": call.before, "homes": call.homes}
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
