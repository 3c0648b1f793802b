"""Python that we write for users. Their text enters it only as literals, or as their own source."""

from __future__ import annotations

from typing import Any

import jinja2

from pytest_e2e_accuracy.torch_compat import configs

STARTED = "Running the compiled code"
WRONG = "Wrong: "
USER_IMPORTS = "# No other import is needed."

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.globals.update(STARTED=STARTED, WRONG=WRONG, USER_IMPORTS=USER_IMPORTS)
_TEMPLATES.filters.update(literal=repr, module_of=lambda name: configs.split(name)[0])


def render(template: str, /, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.py.jinja").render(values)
