"""From the files and folders that a user names to a list of recordings."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..audio.decoder import fault_in
from ..errors import InputError
from ..formats import FORMATS

STDIN = "-"
# In a folder these are always taken, so that a broken one is reported. Others are taken if they hold audio.
MEDIA = (
    "3gp aac ac3 aif aiff amr au avi caf flac flv m2ts m4a m4b m4v mka mkv mov mp2 mp3 mp4 mpeg mpg mts "
    "oga ogg ogv opus sph wav webm wma wmv"
)
SUFFIXES = frozenset(MEDIA.split())


class Input(NamedTuple):
    path: str
    place: Path  # its path below the folder that was named, or else its name

    @property
    def name(self) -> str:
        return "<stdin>" if self.path == STDIN else self.path

    @property
    def identity(self) -> str:
        """The same however it was spelt. Two links to one file stay two inputs, each with its output."""
        folder, name = os.path.split(self.path)
        return STDIN if self.path == STDIN else os.path.join(os.path.realpath(folder), name)


def gather(paths: Sequence[str], fail: Callable[[Exception], None]) -> list[Input]:
    """Each recording once, in the order given, and sorted within a folder. `fail` is given each error."""
    inputs: dict[str, Input] = {}
    for path in paths:
        if path == STDIN:
            found = [Input(path, Path("stdin"))]
        elif os.path.isdir(path):
            found = [Input(file, Path(file).relative_to(path)) for file in walk(path, fail)]
            if not found:
                fail(InputError(f"{path}: no audio or video in this folder"))
        elif os.path.exists(path):
            found = [Input(path, Path(Path(path).name))]
        else:
            found = []
            fail(InputError(f"{path}: no such file or folder" + "; URLs are not fetched" * ("://" in path)))
        for item in found:
            inputs.setdefault(item.identity, item)
    return list(inputs.values())


def walk(top: str, fail: Callable[[Exception], None]) -> Iterator[str]:
    seen = set()
    for folder, folders, names in os.walk(top, onerror=fail, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (os.path.join(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(is_recording, paths)


def is_recording(path: str) -> bool:
    suffix = Path(path).suffix[1:].lower()
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe would wait for ever
        return False
    return suffix in SUFFIXES or (suffix not in FORMATS and fault_in(path) is None)
