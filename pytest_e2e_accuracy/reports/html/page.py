"""Puts the page, its style, its scripts and its data into one file."""

from __future__ import annotations

import base64
import gzip
import hashlib
import html
import json
from importlib.resources import files
from pathlib import Path
from string import Template

from pytest_e2e_accuracy.reports import escape, phrases
from pytest_e2e_accuracy.reports.html.data import heat_map_rows, index
from pytest_e2e_accuracy.reports.html.details import details
from pytest_e2e_accuracy.reports.text import summary
from pytest_e2e_accuracy.result import RunResults
from pytest_e2e_accuracy.textfile import replace_file

_SCRIPTS = (
    "elements.js",
    "outcomes.js",
    "plot.js",
    "key_table.js",
    "detail.js",
    "summary.js",
    "filters.js",
    "heat_map.js",
    "arrow_keys.js",
    "main.js",
)


def write_html(path: Path, run: RunResults) -> None:
    """A model's keys are packed apart from the rest, and unpacked only when it is opened."""
    rows = heat_map_rows(run)
    packs = [_pack("index", index(run, rows))]
    packs += [_pack(f"row-{number}", details(row.results)) for number, row in enumerate(rows)]
    style = _source("report.css")
    script = '"use strict";\n' + "\n".join(map(_source, _SCRIPTS))
    page = Template(_source("page.html")).substitute(
        title=html.escape(escape.one_line(phrases.tally(run))),
        summary=html.escape("\n".join(summary(run))),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        packs="\n".join(packs),
    )
    replace_file(path, [page])


def _source(name: str) -> str:
    return files("pytest_e2e_accuracy.reports.html").joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _pack(name: str, data: object) -> str:
    """As base64, users' text cannot end the element that holds it."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    packed = base64.b64encode(gzip.compress(text.encode(), compresslevel=5, mtime=0)).decode()
    return f'<script type="application/gzip" id="{name}">{packed}</script>'
