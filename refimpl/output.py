"""Safe output: files that are whole or absent, and text that no terminal or spreadsheet will act on."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Control characters, line separators, overrides of direction, and a file name's undecodable bytes.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
FORMULA = re.compile(r"(?![+-]\d*\.?\d+$)\s*[=+@-]")


def printable(text: str, keep: str = "") -> str:
    """Escapes what a terminal would act on, except the characters of `keep`. JSON stays the same JSON."""
    return UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else json.dumps(found[0])[1:-1], text)


def cell(text: str) -> str:
    """Text for a TSV or CSV file. A quote mark keeps a spreadsheet from running it; numbers need none."""
    return "'" + text if FORMULA.match(text) else text


def is_read_only(path: str | os.PathLike[str]) -> bool:
    """Renaming would replace such a file, and root could write to it, so we must ask."""
    return os.path.isfile(path) and not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK))


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a hidden, empty file beside `path`, which takes its place if the block ends well.

    Enter it before the work, and an unwritable folder is found out at once.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():  # /dev/stdout or a pipe must not be replaced
        yield Path(path)
        return
    partial = target.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        partial.touch(exist_ok=False)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
