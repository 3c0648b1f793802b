"""Cached decoding, through a language model's own `generate`, on tokens that we force."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.backends import telling
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.plan import NoEffectError, NotApplicableError, Plan
from pytest_e2e_accuracy.suites.workload import Inputs

NEW_TOKENS = 4
_TOKENS = ("decoder_input_ids", "input_ids")
_NOT_FOR_GENERATE = ("labels", "token_type_ids", "decoder_attention_mask")


def generate(plan: Plan) -> Plan:
    plan.require_no_hooks()
    model: Any = plan.module
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise NotApplicableError("the model does not generate text")
    plan = replace(plan, module=_Decoding(model)).with_inputs(_prompt_and_continuation)
    plan.instance().run(plan.calls[0])  # It may turn out to have no cache.
    plan = replace(plan, min_compiled=0)  # An encoder runs eagerly. The effect covers the rest.
    return plan.compiled(entry=_compiled_steps).with_effect("generate", _effect)


@runs_their_code
def _compiled_steps(module: nn.Module, compiler: Compiler) -> Callable[..., Any]:
    model, graphs_run = module.get_submodule("model"), list[None]()
    backend = telling(compiler.backend, lambda args: graphs_run.append(None))
    forward = compiler.compile(model.forward, backend)

    # `generate` reads the signature to learn what to pass.
    @functools.wraps(model.forward)
    def step(*args: Any, **kwargs: Any) -> Any:
        graphs_run.clear()
        result = forward(*args, **kwargs)
        compiler.tally.add("eager steps", not graphs_run)
        return result

    model.forward = step
    return module


def _effect(compiled: CompiledRun) -> str:
    if compiled.tally.total("eager steps"):
        raise NoEffectError("some decoding steps ran no compiled graph")
    return f"Compiled steps after the prompt, each of one token on a cache: {NEW_TOKENS - 1}."


class _Decoding(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @runs_their_code
    def forward(self, forced: Tensor, **prompt: Any) -> dict[str, Tensor]:
        model, tokens, fed = self.model, iter(forced.unbind(dim=1)), []
        # Published defaults would sample, search with beams or stop early.
        published = model.generation_config
        model.generation_config = type(published)(
            pad_token_id=published.pad_token_id,
            decoder_start_token_id=published.decoder_start_token_id or 0,
        )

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
