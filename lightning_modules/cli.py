"""What the commands share. Imports nothing slow."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from omegaconf.errors import OmegaConfBaseException

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIG_DIR = str(_PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf")

USER_ERRORS = ValueError, TypeError, OSError, OmegaConfBaseException


def collect_less_often() -> None:
    """Imports and compiling make millions of lasting objects, which every collection rescans."""
    gc.set_threshold(100_000)


@contextlib.contextmanager
def one_message() -> Iterator[None]:
    """End with one line for bad input. ``HYDRA_FULL_ERROR=1`` shows the stack trace."""
    try:
        yield
    except USER_ERRORS as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"Error: {error}")
