"""The order that a graph gives its draws, where Inductor's code makes them in another.

Its scheduler may move a library's draw, as it needs no input. Buffers keep the graph's numbering.
"""

from __future__ import annotations

import linecache
import re
import traceback
from collections.abc import Sequence
from typing import NamedTuple

_BUFFER = re.compile(r"\bbuf(\d+)")
_NAME_IN_GENERATED_CODE = "empty_strided_cpu"


class Origin(NamedTuple):
    file: str
    buffer: int


def origin_of_draw() -> Origin | None:
    """Of the one that is being made. None unless it is in the main function of Inductor's code."""
    for frame, number in traceback.walk_stack(None):
        if _NAME_IN_GENERATED_CODE in frame.f_globals:
            code = frame.f_code
            buffers = _BUFFER.findall(linecache.getline(code.co_filename, number))
            is_known = buffers and code.co_name == "call"
            return Origin(code.co_filename, max(map(int, buffers))) if is_known else None
    return None


def graph_order(origins: Sequence[Origin | None]) -> list[int]:
    """Positions in `origins`. They stay as they are, unless all are of one run of one graph."""
    known = {origin: position for position, origin in enumerate(origins) if origin}
    if len(known) < len(origins) or len({origin.file for origin in known}) > 1:
        return list(range(len(origins)))
    return [known[origin] for origin in sorted(known)]
