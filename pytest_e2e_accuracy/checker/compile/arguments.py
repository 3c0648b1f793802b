"""From `--e2e-option`, and from `torch.compile`'s own arguments, to a `Compilation`."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pytest_e2e_accuracy.checker.compile.backends import Backend, resolve_backend
from pytest_e2e_accuracy.checker.compile.compilation import Compilation
from pytest_e2e_accuracy.errors import InputError, did_you_mean
from pytest_e2e_accuracy.torch_compat import configs

_IGNORE_OPTIONS = ("eager", "aot_eager")
_NOT_OURS_TO_PASS = ("model", "backend", "disable")


def compilation_of(
    backend: str | Backend, options: Iterable[str] = (), arguments: Mapping[str, Any] | None = None
) -> Compilation:
    """Each of `options` is `KEY=VALUE`. Raises `InputError` for what no run could use."""
    function, arguments = resolve_backend(backend), dict(arguments or {})
    known = set(inspect.signature(torch.compile).parameters).difference(_NOT_OURS_TO_PASS)
    for name in arguments.keys() - known:
        hint = "; give it as backend=" if name == "backend" else did_you_mean(name, known, 0.6)
        raise InputError(f"compile takes {', '.join(sorted(known))}, and not {name!r}{hint}")
    mode, given = arguments.pop("mode", None), dict(arguments.pop("options", None) or {})
    if guard_filter := given.pop("guard_filter_fn", None):  # torch.compile keeps it for Dynamo.
        arguments["options"] = {"guard_filter_fn": guard_filter}
    settings: dict[str, Any] = {}
    own: dict[str, Any] = {}
    if backend == "inductor":
        given = {**configs.settings_of_mode(mode), **{k.replace("-", "_"): given[k] for k in given}}
        settings = {_full_name(key): value for key, value in given.items()}
    else:
        own = given
    for option in options:
        key, equals, text = (part.strip() for part in option.partition("="))
        if not equals:
            raise InputError(f"the setting {option!r} is not of the form KEY=VALUE")
        if is_setting(key) or backend in ("inductor", *_IGNORE_OPTIONS):
            name = _full_name(key)
            settings[name] = _parse_value(key, text, configs.current_settings(name)[name])
            # A backend that wraps Inductor needs its settings, and another may use the same key.
            if name == key or "options" not in _parameters(function):
                continue
        own[key] = _parse_value(key, text)
    chosen = {"mode": mode if backend != "inductor" and mode != "default" else None, "options": own}
    backend_arguments = {name: value for name, value in chosen.items() if value}
    for name, value in backend_arguments.items():
        if backend in _IGNORE_OPTIONS or not {name, "**"} & _parameters(function):
            called = getattr(backend, "__name__", backend)
            raise InputError(f"the backend {called!r} takes no {name}, but was given {value!r}")
    return Compilation(backend, arguments, backend_arguments, settings)


def is_setting(option: str) -> bool:
    """Whether it is torch's, and not for a backend's own `options`."""
    key = option.partition("=")[0].strip()
    return key.startswith("torch.") or configs.of_inductor(key) in configs.current_settings()


def _parameters(backend: Backend) -> set[str]:
    parameters = inspect.signature(backend).parameters.values()
    return {"**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters}


def _full_name(key: str) -> str:
    name = configs.full_name(key)
    if name not in (known := configs.current_settings(name)):
        short = [each.removeprefix(configs.of_inductor("")) for each in known]
        elsewhere = (each for each in known if each.endswith(f".config.{key}"))
        hint = did_you_mean(next(elsewhere, key), known if name == key else short)
        raise InputError(
            f"unknown {'setting' if name == key else 'Inductor setting'} {key!r}{hint}"
        )
    return name


def _parse_value(key: str, text: str, current: object = None) -> object:
    if isinstance(current, str):
        return text
    try:
        value = ast.literal_eval(text.capitalize() if text.isalpha() else text)
    except (ValueError, SyntaxError):
        value = text
    # Any text is true, so `off` would otherwise turn a switch on.
    if isinstance(current, int | float) and not isinstance(value, int | float | None):
        wanted = "True or False" if isinstance(current, bool) else "a number"
        raise InputError(f"the setting {key!r} takes {wanted}, not {text!r}")
    return value
