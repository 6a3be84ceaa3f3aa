"""From any dtype, layout and rate to 16 kHz mono float32."""

import math
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from ..checks import number
from ..errors import AudioTooLongError, InputError

Samples: TypeAlias = np.ndarray[Any, Any]
Block: TypeAlias = Samples  # [1, n], the mix; or [2, n], the mix and the side signal, (left - right) / 2
Decoded: TypeAlias = Generator[Block | float | str, None, None]  # samples, the stated duration, or a warning

SAMPLE_RATE = 16000
MAX_DURATION = 100 * 3600.0  # seconds
RATES = range(1000, 768001)
MOST_CHANNELS = 64  # a mel has at least 80 rows, and must not pass for audio
LEAST_SIDE = 0.03  # of the mix's power. Channels that differ by less carry the same sound.


def to_float(x: Samples) -> Samples:
    """Integers are PCM at the full scale of their type; unsigned ones are centred on half of it."""
    if x.dtype.kind not in "iu":
        return x.astype(np.float32, copy=False)
    half = 2.0 ** (8 * x.dtype.itemsize - 1)
    scaled = np.multiply(x, 1 / half, dtype=np.float32)
    return scaled - 1 if x.dtype.kind == "u" else scaled


def peak_of(x: Samples, name: str, rate: int, offset: int = 0) -> float:
    """The largest magnitude in [..., n] samples. NaN and infinity are refused, with their place."""
    peak = max(float(x.max(initial=0)), -float(x.min(initial=0)))
    if not math.isfinite(peak):
        at = offset + int(np.isfinite(np.atleast_2d(x)).all(axis=0).argmin())
        raise InputError(f"{name}: NaN or infinite samples, the first at {at / rate:.2f} s")
    return peak


def gain_for(peak: float) -> float:
    """Floats 48 dB over full scale are integers that were cast and never divided."""
    bits = next((bits for bits in (16, 24) if peak <= 2**bits), 32)  # one bit spare, for resampling's ripple
    return 2.0 ** (1 - bits) if peak > 256 else 1.0


class Mixer:
    """The mean of the channels, except in those seconds where they cancel: there, the loudest alone."""

    def __init__(self) -> None:
        self.loudest = 0

    def __call__(self, x: Samples, rate: int) -> Block:  # [C, n]
        if len(x) == 1 or (len(x) == 2 and np.array_equal(x[0], x[1])):
            return x[:1]
        block, rows = np.zeros((2, x.shape[1]), np.float32), 1
        for start in range(0, x.shape[1], rate):
            second = np.ascontiguousarray(x[:, start : start + rate])
            mean = np.divide(second.sum(axis=0), len(x), out=block[0, start : start + rate])
            power, mean_power = variance(second), variance(mean)
            if mean_power < 0.5 * power.sum() / len(x) ** 2:  # half of what unrelated channels keep
                # Between equals, keep to one: each change would flip the sign, and click.
                if self.loudest >= len(x) or power.max() > 2 * power[self.loudest]:
                    self.loudest = int(power.argmax())
                mean[:] = second[self.loudest]
            elif len(x) == 2 and power.mean() - mean_power > LEAST_SIDE * mean_power:  # the side's power
                block[1, start : start + rate], rows = second[0] - mean, 2
        return block[:rows]


def variance(x: Samples) -> Samples:
    """Along the last axis; four times as fast as `var`."""
    return np.einsum("...n,...n->...", x, x) / x.shape[-1] - (np.einsum("...n->...", x) / x.shape[-1]) ** 2


def too_long(name: str, limit: float) -> AudioTooLongError:
    amount = f"{limit / 3600:g} hours" if limit >= 7200 else f"{limit:g} seconds"
    return AudioTooLongError(f"{name}: the audio is longer than the limit of {amount}")


def check_rate(rate: Any) -> int:
    return round(number("sample_rate", rate, RATES[0], RATES[-1]))


def from_array(audio: object, rate: int, name: str) -> Block:
    [(_, block)] = from_chunks([audio], rate, name)
    if rate != SAMPLE_RATE and block.size:
        from scipy.signal import resample_poly

        block = resample_poly(block, SAMPLE_RATE, rate, axis=1)
    return np.ascontiguousarray(block, np.float32)


def from_chunks(chunks: Iterable[object], rate: int, name: str) -> Iterator[tuple[int, Block]]:
    """Consecutive arrays, mixed but not yet resampled."""
    mix, count, low, high = Mixer(), 0, 0, 0
    for chunk in chunks:
        x = channels_first(chunk, name)
        if x.dtype.kind == "i" and x.dtype.itemsize > 2:
            # Lists and `astype(int)` put narrow samples in a wide type.
            low, high = min(low, int(x.min())), max(high, int(x.max()))
            fits = (t for t in (np.int16, np.int32) if np.iinfo(t).min <= low and high <= np.iinfo(t).max)
            x = x.astype(next(fits, x.dtype), copy=False)
        x = to_float(x)
        if len(x) > 1 or rate != SAMPLE_RATE:  # mixing and resampling would hide the place of a NaN
            peak_of(x, name, rate, count)
        count += x.shape[1]
        yield rate, mix(x, rate)


def channels_first(audio: Any, name: str) -> Samples:
    """[C, n]. The shorter axis holds the channels."""
    expected = f"{name}: expected a path, a binary file object or an array of samples"
    try:
        x = np.asarray(audio)
    except (ValueError, TypeError, RuntimeError) as error:  # ragged, or a tensor that is not on the host
        raise InputError(f"{expected}; {str(error).splitlines()[0]}") from error
    if not x.ndim or x.dtype == bool or not np.can_cast(x.dtype, np.float32, "same_kind"):
        raise InputError(f"{expected}, not {type(audio).__name__}" + f" of {x.dtype}" * bool(x.ndim))
    if not x.size:
        return np.zeros((1, 0), np.float32)
    planes = np.atleast_2d(x.squeeze())
    if planes.ndim > 2 or min(planes.shape) > MOST_CHANNELS:
        raise InputError(f"{name}: shape {x.shape} is not (samples,), (samples, channels) or the reverse")
    return planes.T if planes.shape[0] > planes.shape[1] else planes
