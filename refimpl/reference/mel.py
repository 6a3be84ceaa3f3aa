"""The log-mel front end of Whisper and Voxtral."""

from functools import cache
from typing import Any

import numpy as np

from .arrays import Array
from .ops import ArrayOps

RATE = 16_000  # samples a second
FRAME = 400  # samples in a frame
HOP = 160  # samples between frames
WINDOW_FRAMES = 3000  # frames that the encoder takes: 30 s
WINDOW_SAMPLES = WINDOW_FRAMES * HOP


def hann() -> Array:  # [400]
    """The periodic Hann window divides by 400. `numpy.hanning` is symmetric, and divides by 399."""
    return 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(FRAME) / FRAME)


@cache
def fourier() -> Array:  # [400, 2 * 201]
    angle = 2 * np.pi / FRAME * np.outer(np.arange(FRAME), np.arange(FRAME // 2 + 1))
    return np.concatenate([np.cos(angle), np.sin(angle)], axis=1)


def triangles(corners: Array) -> Array:  # [bins + 2] in Hz -> [201, bins]
    low, middle, high = corners[:-2], corners[1:-1], corners[2:]
    hz = np.linspace(0, RATE / 2, FRAME // 2 + 1)[:, None]
    return np.maximum(0, np.minimum((hz - low) / (middle - low), (high - hz) / (high - middle)))


@cache
def mel_filters(bins: int) -> Array:  # [201, bins]
    """Triangles of equal area on Slaney's scale, not HTK's: linear up to 1 kHz (15 mel), then logarithmic."""
    step = np.log(6.4) / 27
    mel = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bins + 2)
    corners = np.where(mel < 15, mel * 1000 / 15, 1000 * np.exp((mel - 15) * step))
    return triangles(corners) * 2 / (corners[2:] - corners[:-2])


@cache
def tables(bins: int, dtype: np.dtype[Any]) -> tuple[Array, Array, Array]:
    return hann().astype(dtype), fourier().astype(dtype), mel_filters(bins).astype(dtype)


def centre(ops: ArrayOps, samples: Array) -> Array:  # [..., N] -> [..., N + 400]
    """Mirror 200 samples at each end, so that frame t is centred on sample 160 t."""
    xp, half = ops.xp, FRAME // 2
    before, after = samples[..., 1 : half + 1], samples[..., -half - 1 : -1]
    return xp.concat([xp.flip(before, axis=-1), samples, xp.flip(after, axis=-1)], axis=-1)


def filtered(ops: ArrayOps, centred: Array, window: Array, basis: Array, filters: Array) -> Array:
    """log10 of each mel filter's energy. The samples hold one more frame, which Whisper drops."""
    xp = ops.xp
    starts = xp.arange((centred.shape[-1] - FRAME) // HOP) * HOP
    frames = xp.take(ops.widen(centred), xp.reshape(starts[:, None] + xp.arange(FRAME), (-1,)), axis=-1)
    frames = ops.tap("mel.frames", xp.reshape(frames, (*centred.shape[:-1], starts.shape[0], FRAME)))
    power = ops.tap("mel.power", ops.spectrum(ops.tap("mel.windowed", frames * window), basis))
    energies = xp.reshape(power, (-1, power.shape[-1])) @ filters
    energies = xp.reshape(energies, (*power.shape[:-1], filters.shape[1]))
    return ops.tap("mel.log", xp.log10(xp.maximum(ops.tap("mel.energies", energies), 1e-10)))


def log_energies(
    ops: ArrayOps, centred: Array, bins: int
) -> Array:  # [..., N + 400] -> [..., N // 160, bins]
    return filtered(ops, centred, *ops.constants(tables, bins, ops.wide))


def normalise(ops: ArrayOps, log: Array, peak: Array) -> Array:
    """`peak` is the maximum over the whole recording, not over one window of it."""
    return ops.tap("mel", (ops.xp.maximum(log, peak - 8) + 4) / 4)


def log_mel(ops: ArrayOps, samples: Array, bins: int) -> Array:  # [B,N] -> [B, N // 160, bins]
    log = log_energies(ops, centre(ops, samples), bins)
    return normalise(ops, log, ops.xp.max(log, axis=(-2, -1), keepdims=True))
