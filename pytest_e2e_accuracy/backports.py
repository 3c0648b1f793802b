"""What Python 3.10 lacks."""

import sys

if sys.version_info >= (3, 11):
    from enum import StrEnum
    from typing import Self
else:
    from backports.strenum import StrEnum
    from typing_extensions import Self

__all__ = ["Self", "StrEnum"]
