"""Audio whole in memory (`read`), or on disk and read by the piece (`Recording`)."""

import io
import os
import tempfile
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from typing import IO, Any, Self

import numpy as np

from ..errors import InputError
from .samples import SAMPLE_RATE, Samples, from_array, gain_for, peak_of

IN_MEMORY = 1 << 22  # bytes: up to a minute of samples never touches the disk


def read(audio: Any, sample_rate: int = SAMPLE_RATE) -> Samples:
    """All of a path, a binary file object or an array, as 16 kHz mono float32.

    `sample_rate` is an array's; a file knows its own. An array that needs no change is not copied.
    """
    with Recording(audio, sample_rate) as recording:
        return recording.whole()


def decode_here(audio: Any, name: str) -> Generator[Samples, None, None]:
    from .decoder import decode

    return decode(audio, name)


class Recording:
    """Takes what `read` takes. A file is decoded once, to a temporary file, so memory is bounded."""

    def __init__(
        self,
        audio: Any,
        sample_rate: int = SAMPLE_RATE,
        stop: threading.Event | None = None,
        decode: Callable[[Any, str], Generator[Samples, None, None]] = decode_here,
    ) -> None:
        """Setting `stop`, from another thread, abandons the decoding."""
        if isinstance(audio, Mapping) and {"array", "sampling_rate"} <= set(audio):  # a row of `datasets`
            audio, sample_rate = audio["array"], audio["sampling_rate"]
        if isinstance(audio, bytes | bytearray):
            audio = io.BytesIO(audio)
        self.name = name_of(audio)
        self.samples: Samples | None = None
        self.length, self.gain, self.lock = 0, 1.0, threading.Lock()
        self.spool: IO[bytes] = io.BytesIO()
        if not is_path(audio) and not hasattr(audio, "read"):
            self.samples = from_array(audio, sample_rate, self.name)
            self.length = len(self.samples)
            return
        try:
            self.fill(decode(audio, self.name), stop or threading.Event())
        except BaseException:
            self.close()
            raise

    def fill(self, blocks: Generator[Samples, None, None], stop: threading.Event) -> None:
        peak = 0.0
        with closing(blocks):
            for block in blocks:
                if stop.is_set():
                    raise InputError(f"{self.name}: reading was stopped")
                peak = max(peak, peak_of(block, self.name, SAMPLE_RATE, self.length))
                self.append(block)
        self.gain = gain_for(peak, self.name)

    def append(self, block: Samples) -> None:
        try:
            if isinstance(self.spool, io.BytesIO) and 4 * (self.length + len(block)) > IN_MEMORY:
                held, self.spool = self.spool.getvalue(), tempfile.TemporaryFile()  # noqa: SIM115
                self.spool.write(held)
            self.spool.write(block.data)
            self.spool.flush()
        except OSError as error:
            raise InputError(
                f"{self.name}: its samples cannot be kept in {tempfile.gettempdir()} "
                f"({error.strerror}); set TMPDIR to a folder with room"
            ) from error
        self.length += len(block)

    def __len__(self) -> int:
        return self.length

    def read(self, start: int, stop: int) -> Samples:
        """A new array of `stop - start` samples, zero outside the recording. Safe from any thread."""
        result = np.zeros(max(stop - start, 0), np.float32)
        first, last = max(start, 0), min(stop, self.length)
        if first >= last:
            return result
        inside = result[first - start : last - start]
        if self.samples is not None:
            inside[:] = self.samples[first:last]
            return result
        with self.lock:
            self.spool.seek(4 * first)
            self.spool.readinto(inside.data)  # type: ignore[attr-defined]
        return result if self.gain == 1 else result * self.gain

    def whole(self) -> Samples:
        """All the samples. An array's are not copied."""
        return self.read(0, self.length) if self.samples is None else self.samples

    def close(self) -> None:
        with self.lock, suppress(OSError):  # on a full disk, closing tries the failed write again
            self.spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_path(audio: Any) -> bool:
    return isinstance(audio, str | os.PathLike)


def name_of(audio: Any) -> str:
    if is_path(audio):
        return os.fsdecode(audio)
    name = getattr(audio, "name", None)
    return name if isinstance(name, str) else "audio"
