"""Writing files so that a kill or a full disk never leaves half of one."""

import contextlib
import csv
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

PARTIAL = ".partial"

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


@contextlib.contextmanager
def atomic(path: Path, text: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` once it is complete and on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL}")
    options = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""} if text else {}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w" if text else "wb", **options) as file:  # type: ignore[call-overload]
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path, text=True) as file:
        file.write(text)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        risky = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
        return f"'{value}" if risky else value

    with atomic(path, text=True) as file:
        writer = csv.writer(file)
        writer.writerow(map(cell, header))
        writer.writerows(map(cell, row) for row in rows)
