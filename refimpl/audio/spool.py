"""Where a recording's samples are kept: in memory up to half a minute, and then in temporary files."""

import tempfile

import numpy as np

from ..errors import InputError
from .samples import Block, Samples

IN_MEMORY = 1 << 19  # samples


class Spool:
    """A file for each row of the blocks. The side signal's has holes wherever a block lacked that row."""

    def __init__(self, name: str) -> None:
        self.name, self.length, self.released = name, 0, 0
        self.array: Block | None = None  # stands in for the files
        self.start_files(0)

    def start_files(self, first: int) -> None:
        self.first = first
        self.files = [tempfile.SpooledTemporaryFile(4 * IN_MEMORY) for _ in range(2)]  # noqa: SIM115

    def append(self, block: Block) -> None:
        try:
            for file, row in zip(self.files, block if self.array is None else ()):
                if self.length - self.first > IN_MEMORY:
                    file.rollover()  # before the seek: in memory, a hole takes room
                file.seek(4 * (self.length - self.first))
                file.write(np.ascontiguousarray(row).data)
                file.flush()
        except OSError as error:
            raise InputError(
                f"{self.name}: its samples cannot be kept in {tempfile.gettempdir()} "
                f"({error.strerror}); set TMPDIR to a folder with room"
            ) from error
        self.length += block.shape[1]

    def read(self, row: int, start: int, stop: int, out: Samples | None = None) -> Samples:
        size = max(stop - start, 0)
        result = np.zeros(size, np.float32) if out is None else out[:size]
        first, last = max(start, self.released), min(stop, self.length)
        if first < last and self.array is not None:
            result[first - start : last - start] = self.array[row, first:last]
        elif first < last:
            self.files[row].seek(4 * (first - self.first))
            self.files[row].readinto(result[first - start : last - start].data)
        return result

    def release(self, stop: int) -> None:
        """Once most of the files is released, the rest moves to new ones."""
        self.released = max(self.released, min(stop, self.length))
        if self.released - self.first > self.length - self.released:
            kept = np.stack([self.read(row, self.released, self.length) for row in range(2)])
            self.close()
            self.start_files(self.released)
            self.length = self.released
            self.append(kept)

    def close(self) -> None:
        for file in self.files:
            try:
                file.close()
            except OSError:  # on a full disk, closing tries the failed write again
                continue

    __del__ = close
