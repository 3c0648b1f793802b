"""Cached decoding, through a language model's own `generate`, on tokens that we force."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.checker.compile.backends import Backend, telling
from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.procedure import NoEffectError, NotApplicableError, Procedure
from pytest_e2e_accuracy.suites.workload import Inputs

NEW_TOKENS = 4
_TOKENS = ("decoder_input_ids", "input_ids")
_NOT_FOR_GENERATE = ("labels", "token_type_ids", "decoder_attention_mask")


class Generate(Procedure):
    _compiled_steps: list[bool]

    def rehearse(self, subject: Subject) -> None:
        model: Any = subject.module
        if not (hasattr(model, "can_generate") and model.can_generate()):
            raise NotApplicableError("the model does not generate text")
        for step in subject.steps:
            step.inputs = _prompt_and_continuation(step.inputs)
        subject.module = _Decoding(model)
        subject.rehearse()

    def compile(self, module: nn.Module, backend: Backend) -> Callable[..., Any]:
        def note_step(args: object) -> None:
            self._compiled_steps[-1] = True

        model = module.get_submodule("model")
        forward = torch.compile(model.forward, backend=telling(backend, note_step))

        # `generate` reads the signature to learn what to pass.
        @functools.wraps(model.forward)
        def step(*args: Any, **kwargs: Any) -> Any:
            self._compiled_steps.append(False)
            return forward(*args, **kwargs)

        self._compiled_steps = []
        model.forward = step
        return module

    def effect(self, compiled: CompiledRun) -> str:
        if not all(self._compiled_steps):
            raise NoEffectError("some decoding steps ran no compiled graph")
        return f"Compiled steps after the prompt, each of one token on a cache: {NEW_TOKENS - 1}."


class _Decoding(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # Published defaults would sample, search with beams or stop early.
        published = model.generation_config
        model.generation_config = type(published)(
            pad_token_id=published.pad_token_id,
            decoder_start_token_id=published.decoder_start_token_id or 0,
        )

    def forward(self, forced: Tensor, **prompt: Any) -> dict[str, Tensor]:
        model, tokens, fed = self.model, iter(forced.unbind(dim=1)), []

        def force(_: Tensor, scores: Tensor) -> Tensor:
            return torch.zeros_like(scores).scatter(1, next(tokens)[:, None], 1.0)

        def note_length(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            given = (kwargs[name] for name in _TOKENS if kwargs.get(name) is not None)
            fed.append(next(given, forced).shape[1])

        # A cache of fixed size, changed in place, is what people compile. Others grow.
        is_static = getattr(model, "_can_compile_fullgraph", False)
        with model.register_forward_pre_hook(note_length, with_kwargs=True):
            generated = model.generate(
                **prompt,
                **({"cache_implementation": "static"} if is_static else {}),
                use_cache=True,
                disable_compile=True,
                max_new_tokens=NEW_TOKENS,
                logits_processor=[force],
                output_logits=True,
                return_dict_in_generate=True,
            )
        if fed[-1] != 1:
            raise NotApplicableError("the model decodes without a cache")
        return {f"logits.token_{n}": logits for n, logits in enumerate(generated.logits, start=1)}


def _prompt_and_continuation(inputs: Inputs) -> Inputs:
    """The forced tokens come out of the given ones, so a full-length prompt leaves them room."""
    name = next((n for n in _TOKENS if isinstance(inputs, dict) and n in inputs), None)
    if not isinstance(inputs, dict) or name is None or inputs[name].shape[1] <= NEW_TOKENS:
        raise NotApplicableError(f"the inputs need input_ids, of over {NEW_TOKENS} tokens")
    tokens, mask = inputs[name], inputs.get("attention_mask")
    prompt = {k: v for k, v in inputs.items() if k not in (name, *_NOT_FOR_GENERATE)}
    if name == "input_ids":
        # Reversed, the padding is on the left, where a batch of prompts has it.
        prompt[name] = tokens[:, NEW_TOKENS:].flip(1)
        if mask is not None:
            prompt["attention_mask"] = mask[:, NEW_TOKENS:].flip(1)
    return {"forced": tokens[:, :NEW_TOKENS].clone(), **prompt}
