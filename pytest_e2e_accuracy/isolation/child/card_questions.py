"""Lets libraries ask about cards as they are imported, without spoiling this process for forks.

torchao asks each card's capability, and transformers imports it. Such a question starts the
runtime, so a throwaway fork asks it. The answers must be true, since the libraries keep them.
"""

from __future__ import annotations

import functools
import itertools
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from pytest_e2e_accuracy.torch_compat import warm_up

# The others, such as `get_device_capability`, call these.
_QUESTIONS = ("current_device", "get_device_properties")


@contextmanager
def asked_elsewhere() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_patched(torch.xpu, "device_count"))  # NVML counts CUDA's.
        warm_up.import_dynamo()  # It knows the questions by identity, so it must see the real ones.
        stack.callback(warm_up.forget_card_properties)
        for module, name in itertools.product((torch.cuda, torch.xpu), _QUESTIONS):
            stack.enter_context(_patched(module, name))
        yield


def _patched(module: ModuleType, name: str) -> AbstractContextManager[Any]:
    real, pid = getattr(module, name), os.getpid()

    @functools.wraps(real)
    def ask(*args: Any, **kwargs: Any) -> Any:
        # A module may keep this function, for the children.
        if os.getpid() == pid and (answer := _in_a_fork(real, *args, **kwargs)):
            return pickle.loads(answer)
        return real(*args, **kwargs)  # If the fork failed, this raises what the library expects.

    return mock.patch.object(module, name, ask)


@functools.cache
def _in_a_fork(question: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            with open(writer, "wb") as pipe:
                pipe.write(pickle.dumps(_portable(question(*args, **kwargs))))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return answer


def _portable(answer: Any) -> Any:
    """A card's properties cannot be pickled."""
    if isinstance(answer, int):
        return answer
    fields = {name: getattr(answer, name, None) for name in dir(answer) if name[0] != "_"}
    plain = (int, float, str, list)
    return SimpleNamespace(**{k: v if isinstance(v, plain) else str(v) for k, v in fields.items()})
