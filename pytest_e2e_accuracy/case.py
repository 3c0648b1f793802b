"""One model in one dtype and mode, with everything needed to run it again."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, replace

from pytest_e2e_accuracy.record import Record

DTYPES = ("float32", "bfloat16", "float16", "amp_bf16", "amp_fp16")
AS_BUILT = "as_built"
TF32 = "tf32"
OTHER_DTYPES = (TF32, AS_BUILT)
"""Those that `all` leaves out."""
KNOWN_DTYPES = (*DTYPES, *OTHER_DTYPES)
MODES = ("training", "inference")
QUICK_SUITE = "huggingface_quick"
SIZES = ("auto", "full", "shallow", "tiny")
FIXTURE = "fixture"
"""The suite of the checks in users' own tests."""

# The settings that the reproduce command spells out where they differ from the default.
_OPTION_OF_FIELD = {
    "variant": "--e2e-variant",
    "ranks": "--e2e-ranks",
    "model_list": "--e2e-models",
    "device": "--e2e-device",
    "reference_device": "--e2e-reference-device",
    "size": "--e2e-size",
    "backend": "--e2e-backend",
    "attention": "--e2e-attention",
    "seed": "--e2e-seed",
    "tolerance": "--e2e-tolerance",
    "min_compiled": "--e2e-min-compiled",
    "batch_size": "--e2e-batch-size",
    "torchbench": "--e2e-torchbench",
}


@dataclass(frozen=True)
class Case(Record):
    suite: str
    """The suite's name in ids and reports."""
    model: str
    dtype: str = "float32"
    mode: str = "training"
    variant: str = ""
    """Names in `variants.VARIANTS`, joined by `+`; empty for plain `torch.compile`."""
    source: str = ""
    """The path given to `--e2e-suite`, or the fixture's test; empty for a named suite."""
    builder: str = ""
    """The module that builds the model, as an import string: see `suites.workload`."""
    model_list: str = ""
    """The path given to `--e2e-models`."""
    device: str = "auto"
    reference_device: str = "auto"
    size: str = "auto"
    backend: str = "inductor"
    attention: str = ""
    """The attention implementation for transformers; empty for the model's default."""
    imports: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """Settings of torch or of the backend, each as `KEY=VALUE`."""
    seed: int = 0
    tolerance: float = 1.0
    """Multiplies every bound."""
    batch_size: int = 0
    """Samples in a batch; 0 for the suite's own choice."""
    pretrained: bool = False
    """Load the model's published weights in place of random ones."""
    torchbench: str = ""
    """The path of the user's TorchBench checkout."""
    ranks: int = 2
    """Processes in a distributed variant."""
    min_compiled: float = 0.5
    """The share of the arithmetic that must run in compiled graphs."""
    end_to_end_only: bool = False
    """Leave out the checks of the graphs and of the kernels."""

    @property
    def starts_shallow(self) -> bool:
        """Whether `auto` passes over `full`. Two layers generate most of a model's kernels."""
        return self.suite == QUICK_SUITE and not self.pretrained

    @property
    def training(self) -> bool:
        return self.mode == "training"

    @property
    def is_from_fixture(self) -> bool:
        return self.suite == FIXTURE and not self.builder

    @property
    def category(self) -> str:
        return "_".join(filter(None, (self.suite, self.dtype, self.mode, self.variant)))

    @property
    def id(self) -> str:
        """The pytest node id."""
        return f"{self.category}::{self.model}"

    def reproduce_command(self) -> str:
        """A shell command that runs this case and no other."""
        default = Case(self.suite, self.model)
        words, target = ["pytest", f"--e2e-suite={self.source or self.suite}"], self.id
        if self.is_from_fixture:  # The test itself has the model, and any backend that is no name.
            backend = self.backend if self.backend.startswith("<") else default.backend
            default = replace(default, size=self.size, backend=backend)
            words, target = ["pytest"], self.source
        words += [f"--e2e-dtype={self.dtype}", f"--e2e-mode={self.mode}"]
        words += [
            f"{option}={getattr(self, name)}"
            for name, option in _OPTION_OF_FIELD.items()
            if getattr(self, name) != getattr(default, name)
        ]
        words += ["--e2e-pretrained"] * self.pretrained
        words += ["--e2e-end-to-end-only"] * self.end_to_end_only
        words += [f"--e2e-import={module}" for module in self.imports]
        words += [f"--e2e-option={option}" for option in self.options]
        return shlex.join([*words, target])
