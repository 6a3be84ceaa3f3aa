"""Audio whole in memory (`read`), or on disk and read by the piece while it is decoded (`Recording`)."""

import io
import math
import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from typing import IO, Any, Protocol, Self, TypeAlias, Union

import numpy as np

from ..errors import InputError
from . import samples
from .samples import MAX_DURATION, SAMPLE_RATE, Block, Decoded, Samples, gain_for, peak_of, too_long
from .spool import Spool

LEAD = 120 * SAMPLE_RATE  # how far a live source is read past what its consumer has asked for


class HasArray(Protocol):
    def __array__(self) -> Any: ...


AudioInput: TypeAlias = Union[
    str, os.PathLike[str], bytes, IO[bytes], HasArray, Sequence[float], Mapping[str, Any], "Recording"
]


def read(audio: object, sample_rate: int = SAMPLE_RATE) -> Samples:
    """All of a path, bytes, a binary file object or an array, as 16 kHz mono float32.

    `sample_rate` is an array's; a file knows its own. An array that needs no change is not copied.
    """
    with Recording(audio, sample_rate) as recording:
        return recording.whole()


class Recording:
    """Takes what `read` takes, or an iterator of arrays. Its methods are safe from any thread.

    background: return at once, and grow on a thread (a new one, or that executor's). An iterator always does.
    live: read a pipe as its bytes arrive, in the background. `raw` bytes are 16 kHz mono s16le.
    max_duration: in seconds. Samples that a live source has released do not count.
    in_worker: decode a path in another process, so as not to compete for the GIL.
    """

    def __init__(
        self,
        audio: Any,
        sample_rate: int = SAMPLE_RATE,
        *,
        background: bool | Executor = False,
        live: bool = False,
        raw: bool = False,
        max_duration: float = MAX_DURATION,
        in_worker: bool = False,
    ) -> None:
        if isinstance(audio, Mapping) and {"array", "sampling_rate"} <= set(audio):  # a row of `datasets`
            audio, sample_rate = audio["array"], audio["sampling_rate"]
        audio = audio.whole() if isinstance(audio, Recording) else audio
        audio = io.BytesIO(audio) if isinstance(audio, bytes | bytearray) else audio
        name = os.fsdecode(audio) if is_path(audio) else getattr(audio, "name", None)
        self.name, self.max_duration = name if isinstance(name, str) else "audio", max_duration
        self.live = live or is_chunks(audio)
        self.stated_duration: float | None = None  # seconds; good enough for a progress bar only
        self.available, self.ended = 0, False  # the samples that can be read now, and whether more will come
        self.channels = 1  # 2 from the moment that the two channels of a stereo source differ
        self.error: BaseException | None = None
        self.changed, self.spool = threading.Condition(), Spool(self.name)
        self.wanted, self.peak, self.closed = 0.0, 0.0, False

        if is_path(audio) or hasattr(audio, "read"):
            from . import decoder, worker

            decode = worker.decode if in_worker and is_path(audio) else decoder.decode
            items = decode(audio, self.name, float(max_duration), live, raw)
        elif is_chunks(audio):
            from .resampling import resampled

            items = resampled(samples.from_chunks(audio, samples.check_rate(sample_rate), self.name))
        else:
            self.spool.array = block = samples.from_array(audio, samples.check_rate(sample_rate), self.name)
            items, background, self.live = (x for x in [block.shape[1] / SAMPLE_RATE, block]), False, False
        if isinstance(background, Executor):
            background.submit(self.fill, items)
        elif background or self.live:
            threading.Thread(target=self.fill, args=[items], name="refimpl-read", daemon=True).start()
        else:
            self.fill(items)
            self.wait()

    def fill(self, items: Decoded) -> None:
        try:
            with closing(items):
                while not self.closed and (item := next(items, None)) is not None:
                    if isinstance(item, str):
                        warnings.warn(item, stacklevel=2)
                    elif isinstance(item, float):
                        self.stated_duration = item
                    else:
                        self.append(item)
        except BaseException as error:  # `wait` raises it
            self.error = self.error or error
        with self.changed:
            self.available, self.ended = self.spool.length, True
            if self.error and not self.live:
                self.close()
            self.changed.notify_all()

    def append(self, block: Block) -> None:
        if self.spool.length + block.shape[1] - self.spool.released > self.max_duration * SAMPLE_RATE:
            raise too_long(self.name, self.max_duration)
        peak = max(self.peak, peak_of(block[0], self.name, SAMPLE_RATE, self.spool.length))
        if (gain := gain_for(peak)) != gain_for(self.peak):
            cause = f"float samples reach {peak:g}, so they are read as {1 - math.log2(gain):g}-bit values"
            warnings.warn(f"{self.name}: {cause}", stacklevel=2)
        with self.changed:
            self.spool.append(block)
            self.peak, self.channels = peak, max(self.channels, len(block))
            if self.live or peak < 4:  # or else the gain is in doubt until the end of the file
                self.available = self.spool.length
            self.changed.notify_all()
            self.changed.wait_for(lambda: not self.live or self.closed or self.available < self.wanted + LEAD)

    def wait(self, count: float = math.inf, timeout: float | None = None) -> int:
        """Blocks until `count` samples exist or the input ends, and returns how many exist.

        With `timeout=0` it only asks. If decoding failed, this raises the error; a live source first gives
        the samples that came before it.
        """
        with self.changed:
            self.wanted = max(self.wanted, count)
            self.changed.notify_all()
            self.changed.wait_for(lambda: self.available >= count or self.ended or self.closed, timeout)
            if self.error and not (self.live and count <= self.available):
                raise self.error
            return self.available

    def __len__(self) -> int:
        """Blocks until the input ends."""
        return self.wait()

    def read(self, start: int, stop: int, channel: int | None = None, out: Samples | None = None) -> Samples:
        """A new array of `stop - start` samples, zero outside the recording. It waits for them.

        Channel 0 is the left and 1 the right. Wherever they carry the same sound, both give the mix.
        With `out`, which must hold zeros, they go to the start of that.
        """
        self.wait(stop)
        with self.changed:
            x = self.spool.read(0, start, stop, out)
            if channel is not None and self.channels == 2:
                x += (1, -1)[channel] * self.spool.read(1, start, stop)
        return x if (gain := gain_for(self.peak)) == 1 else np.multiply(x, gain, out=x)

    def whole(self) -> Samples:
        """All the samples. An array's are not copied."""
        if self.spool.array is not None and gain_for(self.peak) == 1:
            return self.spool.array[0]
        return self.read(0, len(self))

    def release(self, stop: int) -> None:
        """Promises that no sample before `stop` will be read again, so that a live source can drop them."""
        with self.changed:
            if self.live:
                self.spool.release(stop)

    def close(self) -> None:
        """Stops the decoding, and frees the samples."""
        with self.changed:
            if not self.ended:
                self.error = self.error or InputError(f"{self.name}: reading was stopped")
            self.closed = True
            self.spool.close()
            self.changed.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_path(audio: object) -> bool:
    return isinstance(audio, str | os.PathLike)


def is_chunks(audio: object) -> bool:
    """Whether it is an iterable of arrays, and not itself an array, a list or a file."""
    whole = isinstance(audio, Sequence | Mapping) or any(hasattr(audio, name) for name in ("shape", "read"))
    return isinstance(audio, Iterable) and not whole
