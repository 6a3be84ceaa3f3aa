"""A clip's way into a prompt: samples, one mel, chunks of 30 s, and a row for each placeholder."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ..audio import Recording
from ..backend import Ops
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


def read_clip(w: voxtral.Voxtral, audio: Any, rate: int, context: int | None = None) -> Clip:
    width = w.projector.second.weight.shape[0]
    if isinstance(audio, np.ndarray) and audio.shape[1:] == (width,) and len(audio) > 8:  # not channels
        if audio.dtype.kind != "f" or not np.isfinite(audio).all():
            raise InputError("audio: encoded rows must be finite floating-point numbers")
        return Clip(audio, len(audio))
    # A conversation's next turn reads the same file object again.
    position = audio.tell() if hasattr(audio, "seekable") and not audio.closed and audio.seekable() else None
    with Recording(audio, rate) as recording:
        if position is not None:
            audio.seek(position)
        if not (rows := rows_for(w, len(recording))):
            raise InputError(f"{recording.name}: the audio is empty")
        if context is not None and rows >= context:
            raise InputError(
                f"{recording.name}: {len(recording) / mel.RATE / 60:.1f} minutes take {rows} tokens, "
                f"which do not fit in the model's context of {context}"
            )
        return Clip(recording.whole(), rows)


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
