"""Which of a frame's compilations Dynamo runs, where the guards of several hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError, private


class CompileId(NamedTuple):
    frame: int
    number: int
    """How often the frame had been compiled before."""


def current_compile_id() -> CompileId | None:
    try:
        return _plain(private("torch._guards:CompileContext.current_compile_id")())
    except MovedApiError:
        return None


class Preference:
    """While it is entered, the oldest compilation that is due and whose guards hold is run.

    Dynamo itself runs the one that it used last. So once it has compiled a frame for any size, the
    code for the first size is never run again.
    """

    def __init__(self, is_due: Callable[[CompileId], bool]) -> None:
        self.replacements: dict[CompileId | None, set[CompileId]] = {}
        """For one that was run, the newer ones whose guards held for the same arguments."""
        self._is_due = is_due
        self._is_on = False

    def __enter__(self) -> None:
        # Without these names some graph may not be reached, which the caller reports.
        with suppress(MovedApiError, AttributeError, TypeError):
            for frame in _guards_of_recompiled_frames():
                for id_, guards in frame.items():
                    guard = partial(self._may_run, id_, frame)
                    guards.root.add_lambda_guard(guard, ["no other graph is due"], None)
        self._is_on = True

    def __exit__(self, *_: object) -> None:
        self._is_on = False  # A guard cannot be taken back.

    def _may_run(self, own: CompileId, frame: dict[CompileId, Any], f_locals: Any) -> bool:
        if not self._is_on:
            return True
        is_due = self._is_due(own)
        # To ask its own guards from within them would deadlock.
        others = [id_ for id_ in frame if id_ != own and (is_due or self._is_due(id_))]
        self._is_on = False  # Theirs include this one.
        try:
            holding = {id_ for id_ in others if frame[id_].check(f_locals)}
        finally:
            self._is_on = True
        if is_due:  # It is no longer once it has run, so the last of these is of that time.
            self.replacements[own] = {id_ for id_ in holding if id_ > own}
        return not any(self._is_due(id_) and (id_ < own or not is_due) for id_ in holding)


def _guards_of_recompiled_frames() -> Iterator[dict[CompileId, Any]]:
    entries_of = private("torch._C._dynamo.eval_frame:_debug_get_cache_entry_list")
    codes = (reference() for reference in private("torch._dynamo.convert_frame:input_codes.seen"))
    for entries in map(entries_of, filter(None, codes)):
        frame = {id_: each.guard_manager for each in entries if (id_ := _plain(each.compile_id))}
        if len(frame) > 1:
            yield frame


def _plain(compile_id: Any) -> CompileId | None:
    if compile_id is None or compile_id.frame_id is None:
        return None
    return CompileId(compile_id.frame_id, compile_id.frame_compile_id)
