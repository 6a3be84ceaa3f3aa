"""The bytes that FFmpeg is given. They have no name, so it goes by content and never by suffix."""

import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from ..errors import InputError


class Part:
    """A range of a file, as a file. FFmpeg is told that it has `claimed_size` bytes; -1 is unknown."""

    def __init__(self, file: IO[bytes], start: int, size: int, claimed_size: int | None = None) -> None:
        self.file, self.start, self.size, self.at = file, start, size, 0
        self.claimed_size, self.furthest = claimed_size or size, 0

    def peek(self, at: int, count: int) -> bytes:
        if at >= self.size:
            return b""
        self.file.seek(self.start + at)
        return self.file.read(min(count, self.size - at))

    def read(self, count: int) -> bytes:
        self.at += len(data := self.peek(self.at, count))
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self.claimed_size < 0:
            return -1
        self.at = max(offset + (0, self.at, self.claimed_size)[whence], 0)
        self.furthest = max(self.furthest, self.at)
        return self.at

    def tell(self) -> int:
        return self.at

    def cut(self, start: int, stop: int | None = None) -> "Part":
        return Part(self.file, self.start + start, max((self.size if stop is None else stop) - start, 0))


class Pipe(Part):
    """Gives bytes as they arrive. It counts as empty, so nothing is looked for in it."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, 0, 0)
        # A thread that waits inside standard input's buffer makes Python abort at exit.
        file = getattr(file, "raw", file) if file is getattr(sys.stdin, "buffer", None) else file
        self.read_some = getattr(file, "read1", file.read)
        self.unread = b""
        while len(self.unread) < 12 and (data := self.read_some(12)):
            self.unread += data
        self.head = self.unread

    def peek(self, at: int, count: int) -> bytes:
        return self.head[at : at + count]

    def read(self, count: int) -> bytes:
        data, self.unread = self.unread[:count], self.unread[count:]
        return data or self.read_some(count)

    def seekable(self) -> bool:
        return False


@contextmanager
def opened(audio: Any, name: str, live: bool = False) -> Iterator[Part]:
    """A path, which is only ever a local file, or a file object from where it stands."""
    try:
        with ExitStack() as stack:
            file = getattr(audio, "buffer", audio)  # sys.stdin
            if isinstance(audio, str | os.PathLike):
                if stat.S_ISCHR(os.stat(audio).st_mode):
                    raise InputError(f"{name}: a device, not an audio file")
                file = stack.enter_context(open(audio, "rb"))
            if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
                raise InputError(f"{name}: the file object must be open, in binary mode")
            if not (hasattr(file, "seekable") and file.seekable()):
                if live:
                    yield Pipe(file)
                    return
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())  # an MP4's index comes last
                shutil.copyfileobj(pipe, file)
            start = file.tell()
            file.seek(0, os.SEEK_END)
            if not (size := file.tell()):
                raise InputError(f"{name}: the file is empty")
            yield Part(file, 0, size).cut(start if start < size else 0)  # one just written is rewound
    except FileNotFoundError as error:
        raise InputError(f"{name}: no such file" + "; URLs are not fetched" * ("://" in name)) from error
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from error
