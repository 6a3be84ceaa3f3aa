"""A clip's way into a prompt: samples, one mel, chunks of 30 s, and a row for each placeholder."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ..audio import Recording
from ..backend import Ops
from ..checks import finite
from ..errors import InputError
from ..reference import mel, voxtral
from ..reference.arrays import Array


@dataclass(frozen=True, eq=False)
class Clip:
    values: Array  # samples [N], or rows [rows, D] that `encode` gave
    rows: int

    def fingerprint(self) -> int:
        """Negative, so that it is no token's id."""
        digest = hashlib.sha256(np.ascontiguousarray(self.values).data).digest()
        return -1 - int.from_bytes(digest[:7])


def rows_for(w: voxtral.Voxtral, samples: int) -> int:
    """375 for each 30 s that is begun."""
    return -(-samples // mel.WINDOW_SAMPLES) * w.chunk_rows


def read_clip(w: voxtral.Voxtral, audio: Any, rate: int, context: float = math.inf) -> Clip:
    width = w.projector.second.weight.shape[0]
    if isinstance(audio, np.ndarray) and audio.shape[1:] == (width,) and len(audio) > 8:  # not channels
        return Clip(finite("audio", audio), len(audio))
    samples = read_samples(audio, rate, context, w.chunk_rows)
    return Clip(samples, rows_for(w, len(samples)))


def read_samples(audio: Any, rate: int, context: float, chunk_rows: int = 375) -> Array:
    """A clip that is empty, or too long for the context, is refused before it is held in memory."""
    # A conversation's next turn reads the same file object again.
    position = audio.tell() if hasattr(audio, "seekable") and not audio.closed and audio.seekable() else None
    with Recording(audio, rate) as recording:
        if position is not None:
            audio.seek(position)
        if not (rows := math.ceil(len(recording) / mel.WINDOW_SAMPLES) * chunk_rows):
            raise InputError(f"{recording.name}: the audio is empty")
        if rows >= context:
            raise InputError(
                f"{recording.name}: {len(recording) / mel.RATE / 60:.1f} minutes take {rows} tokens, "
                f"which do not fit in the model's context of {context}"
            )
        return recording.whole()


def mel_chunks(ops: Ops, samples: Array, bins: int) -> Array:  # [N] -> [chunks,3000,bins]
    """The mel of the whole padded clip: frames reach across the joins, and all chunks share one floor."""
    padded = ops.mutable.xp.zeros(-(-len(samples) // mel.WINDOW_SAMPLES) * mel.WINDOW_SAMPLES, ops.wide)
    padded[: len(samples)] = ops.mutable.asarray(samples)
    centred, step = mel.centre(ops.mutable, padded), ops.encoder_batch_size * mel.WINDOW_SAMPLES
    parts = [centred[start : start + step + mel.FRAME] for start in range(0, len(padded), step)]
    log = ops.xp.concat([mel.log_energies(ops, ops.asarray(part), bins) for part in parts])
    return ops.xp.reshape(mel.normalise(ops, log, ops.xp.max(log)), (-1, mel.WINDOW_FRAMES, bins))


def unstack(x: Array) -> list[Array]:
    return [x[i, ...] for i in range(x.shape[0])]


def encode_chunks(ops: Ops, w: voxtral.Voxtral, chunks: Iterator[Array]) -> Iterator[Array]:  # -> [375,D]
    while batch := list(islice(chunks, ops.encoder_batch_size)):
        yield from unstack(ops.graphed(voxtral.encode, w, ops.narrow(ops.xp.stack(batch))))


def encode_prompts(ops: Ops, w: voxtral.Voxtral, prompts: Sequence[Sequence[Clip]]) -> list[Array | None]:
    """The rows of each prompt's clips, joined. Encoder passes are shared, and a clip is encoded once."""
    clips = list(dict.fromkeys(clip for prompt in prompts for clip in prompt))
    raw = [clip for clip in clips if clip.values.ndim == 1]
    with ops.active():
        mels = (chunk for clip in raw for chunk in unstack(mel_chunks(ops, clip.values, w.encoder.mel_bins)))
        encoded = encode_chunks(ops, w, mels)
        parts = {
            clip: list(islice(encoded, clip.rows // w.chunk_rows))
            if clip.values.ndim == 1
            else [ops.narrow(ops.asarray(clip.values))]
            for clip in clips
        }
        joined = ([part for clip in prompt for part in parts[clip]] for prompt in prompts)
        return [ops.xp.concat(rows) if rows else None for rows in joined]
