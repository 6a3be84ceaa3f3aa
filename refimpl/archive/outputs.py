"""Output files that no two inputs share, and that never replace what refimpl did not write.

A hidden ledger in the folder says which input each name belongs to, and what was written under it.
It is only appended to and the first claim on a name stands, so runs side by side need no lock.
"""

import json
import os
import tempfile
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from hashlib import file_digest, sha256
from itertools import count, takewhile
from pathlib import Path

from ..errors import InputError
from ..formats import FORMATS
from ..output import atomic, is_read_only
from .inputs import STDIN, Input

LEDGER = ".refimpl-outputs"
VERSION = 2


class Outputs:
    """Gives each of `inputs` a name in `folder`. A folder that cannot be written to is refused at once."""

    def __init__(self, inputs: Sequence[Input], folder: Path) -> None:
        check_writable(folder)
        self.folder, root = folder, folder.resolve()
        self.sources = {i: STDIN if i.path == STDIN else os.path.relpath(i.identity, root) for i in inputs}
        protected = {key(os.path.realpath(item.path)) for item in inputs}
        wanted = Counter(name for item in inputs for name in {key(name) for name in natural(item)})
        numbers = defaultdict[str, Iterator[int]](lambda: count(1))

        def usable(name: str) -> bool:
            paths = [f"{root}/{name}.{suffix}" for suffix in FORMATS]
            taken = filter(os.path.exists, paths)
            return not any(os.path.isdir(path) or key(os.path.realpath(path)) in protected for path in taken)

        def choices(names: list[str]) -> Iterator[str]:
            yield from (name for name in names if wanted[key(name)] == 1)
            yield from (f"{names[0]}-{number}" for number in numbers[key(names[0])])

        while True:
            self.read()
            self.names = {source: name for name, source in self.owners.values() if usable(name)}
            claims = []
            for item, source in self.sources.items():
                if source not in self.names:
                    name = next(n for n in choices(natural(item)) if key(n) not in self.owners and usable(n))
                    self.owners[key(name)] = name, source
                    claims.append({"output": name, "input": source})
            if not claims:
                break
            self.append(claims)  # and read again: another run may have been first
        for parent in sorted({(folder / self.names[source]).parent for source in self.sources.values()}):
            check_writable(parent)

    def paths(self, item: Input, format: str) -> Iterator[Path]:
        """talk.srt, and then the names that stand in for it: talk.2.srt, talk.3.srt"""
        name = self.names[self.sources[item]]
        others = (f"{name}.{number}" for number in count(2))
        yield self.folder / f"{name}.{format}"
        yield from (self.folder / f"{other}.{format}" for other in others if key(other) not in self.owners)

    def is_done(self, item: Input, format: str) -> bool:
        """Whether this output was written and is still there, edited or not."""
        there = takewhile(os.path.lexists, self.paths(item, format))
        return item.path != STDIN and any((path, self.sources[item]) in self.hashes for path in there)

    def target(self, item: Input, format: str, overwrite: bool, new_hash: str = "") -> Path:
        """Where to write now: beside any file that is another's, edited or read-only, unless `overwrite`."""
        for path in self.paths(item, format):
            ours = set() if is_read_only(path) else self.hashes.get((path, self.sources[item]), set())
            if overwrite or not os.path.lexists(path) or hash_of(path) in ours | {new_hash}:
                break
            cause = "is read-only" if is_read_only(path) else "may hold your own work"
            warnings.warn(f"{path} {cause}, so it is kept; --overwrite replaces it", stacklevel=2)
        return path

    def record(self, item: Input, path: Path, new_hash: str = "") -> None:
        """Notes what refimpl wrote at `path`, or is about to write."""
        name, source = path.relative_to(self.folder).as_posix(), self.sources[item]
        self.append([{"output": name, "input": source, "sha256": new_hash or str(hash_of(path))}])

    def write(self, item: Input, format: str, text: str, overwrite: bool = False) -> Path:
        new_hash = sha256(text.encode()).hexdigest()
        path = self.target(item, format, overwrite, new_hash)
        with atomic(path) as partial:
            partial.write_bytes(text.encode())
            self.record(item, path, new_hash)  # first, so that after a kill both contents are known as ours
        return path

    def read(self) -> None:
        self.owners: dict[str, tuple[str, str]] = {}  # by `key`: each claimed name, with its input
        self.hashes = defaultdict[tuple[Path, str], set[str]](set)  # of all that was written, with its input
        path = self.folder / LEDGER
        for line in path.read_bytes().splitlines() if path.exists() else []:
            try:
                entry = json.loads(line)
                version, name, source = entry["version"], entry["output"], str(entry["input"])
                outside = Path(name).is_absolute() or ".." in Path(name).parts[:-1]
            except (ValueError, KeyError, TypeError, RecursionError):  # torn by a kill, before it was used
                continue
            if version not in (1, VERSION):
                raise InputError(f"{path}: format version {version} needs a newer refimpl")
            if "sha256" in entry:
                self.hashes[self.folder / name, source].add(str(entry["sha256"]))
            elif not outside and key(name) not in self.owners:
                self.owners[key(name)] = name, source
                for suffix in FORMATS if version == 1 else ():  # it kept no hashes: done, and perhaps edited
                    self.hashes[self.folder / f"{name}.{suffix}", source] = set()

    def append(self, entries: list[dict[str, str]]) -> None:
        lines = "".join("\n" + json.dumps({"version": VERSION} | entry) for entry in entries)
        try:
            with (self.folder / LEDGER).open("ab") as file:
                file.write(lines.encode())  # each starts by ending any torn line
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.folder / LEDGER)) from error


def hash_of(path: Path) -> str | None:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return None
    with path.open("rb") as file:
        return file_digest(file, sha256).hexdigest()


def natural(item: Input) -> list[str]:
    """The output names that an input would like, best first: talk, talk.mp3, monday-talk."""
    place, parent = item.place, Path(item.identity).parent.name
    names = [place.stem, place.name, f"{parent}-{place.stem}"]
    return [place.with_name(name).as_posix() for name in names]


def key(name: str) -> str:
    """Equal for names that some file systems treat as the same."""
    return unicodedata.normalize("NFC", name).casefold()


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"{folder}: cannot write to this folder: {cause}") from error
