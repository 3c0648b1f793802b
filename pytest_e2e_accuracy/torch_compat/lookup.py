"""A name is looked up when it is needed, so one that has moved stops only what needs it."""

from __future__ import annotations

import pkgutil
from typing import Any

import torch


class MovedApiError(Exception):
    """This torch lacks a private name. Only the feature that needs it stops."""


def private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise MovedApiError(
            f"torch {torch.__version__} has no {name.replace(':', '.')}, which this case needs"
        ) from error
