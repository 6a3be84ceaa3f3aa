"""What transcription needs of the model besides decoding. The scheduler runs each pass on a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from typing import NamedTuple

import numpy as np

from ..backend import Ops
from ..engine import Scheduler
from ..reference import whisper
from ..reference.arrays import Array
from ..reference.layers import final, positions
from ..reference.ops import log_softmax, softmax
from ..reference.weights import Encoded
from ..transcription.features import Window, features
from .tokenizer import Controls

LOGIT_ROWS = 512  # that are held at once


class Forced(NamedTuple):
    """Known text to feed to the decoder."""

    encoded: Array
    prompt: list[int]
    text: list[int]
    frames: int  # of content in the window
    scored: bool = True  # whether the log-probabilities are wanted; they take a row of logits for each token
    wants_attention: bool = False  # each head's [H,T,S] at all positions, in place of the tokens' frames


@dataclass(frozen=True, eq=False)
class Passes:
    ops: Ops
    scheduler: Scheduler
    weights: whisper.Whisper
    controls: Controls
    heads: dict[int, list[int]]  # the cross-attention heads that follow the speech, by layer
    silence: list[Array] = field(default_factory=list)  # holds its encoding, once that has been needed

    def batch_size(self, run: object) -> int:
        """The decoder's passes have as many launches as the encoder's, for far less work on each window."""
        more = 1 if run == self.encode or not self.ops.on_gpu else 2 if run == self.teacher_force else 8
        return more * self.ops.encoder_batch_size

    def encode(self, windows: Sequence[Window]) -> list[Array]:
        ops, encoder = self.ops, self.weights.encoder
        with ops.active():
            mels = ops.narrow(features(ops, windows, encoder.mel_bins))
            encoded = ops.graphed(whisper.encode, encoder, mels)
            # Copies, or one slow window would keep the whole batch alive.
            return [ops.xp.stack([encoded[i, ...]])[0, ...] for i in range(len(windows))]

    def detect_language(self, items: Sequence[tuple[Array, Array]]) -> Iterator[Array]:
        """An item is an encoded window and [N,S] indices. Each of the N listens to its S states alone.

        Gives [N, languages] probabilities. The cost of cross-attention is in proportion to S.
        """
        ops, xp, ids = self.ops, self.ops.xp, self.controls.languages
        found: dict[int, tuple[Callable[[], Array], slice]] = {}
        for size in {rows.shape[1] for _, rows in items}:
            group = {i: item for i, item in enumerate(items) if item[1].shape[1] == size}
            with ops.active():
                parts = [xp.take(x, ops.asarray(i.astype("i").ravel()), axis=0) for x, i in group.values()]
                audio = xp.reshape(xp.concat(parts), (-1, size, parts[0].shape[1]))
                tokens = ops.asarray(np.full((audio.shape[0], 1), self.controls.sot, np.int32))
                logits = ops.graphed(first_logits, self.weights.decoder, audio, tokens)
                download = ops.start_download(logits[:, ids.start : ids.stop])
            for (i, (_, rows)), stop in zip(group.items(), accumulate(len(i) for _, i in group.values())):
                found[i] = download, slice(stop - len(rows), stop)
        return (softmax(np, wait()[own].astype(np.float64)) for _, (wait, own) in sorted(found.items()))

    def teacher_force(self, items: Sequence[Forced]) -> Iterator[tuple[Array, Array]]:
        """The log-probability of each token of each text, and the frame at which it is spoken."""
        ops, xp, decoder = self.ops, self.ops.xp, self.weights.decoder
        firsts = np.array([len(item.prompt) - 1 for item in items])  # the positions that predict the texts
        sizes = np.array([(len(item.text) + 1, max(item.frames // 2, 1)) for item in items])
        ends, columns = firsts + sizes[:, 0] + 1, int(sizes[:, 1].max())
        ids = np.full((len(items), ends.max()), self.controls.eot, np.int32)  # no position sees its padding
        for row, item, end in zip(ids, items, ends):
            row[: end - 1] = item.prompt + item.text
        by_head, attention = any(item.wants_attention for item in items), list[Array]()
        with ops.active():
            content = np.arange(columns) < sizes[:, 1, None, None, None]
            mask = ops.asarray(np.where(content, 0, -np.inf).astype(ops.wide))
            tokens, pos = ops.asarray(ids), positions(ops, *ids.shape)
            x = next(whisper.states(ops, decoder, tokens, pos, None, ()))
            audio = self.scheduler.batches.cross_kv([item.encoded for item in items])
            for layer, (block, kv) in enumerate(zip(decoder.blocks, audio)):
                if layer in self.heads:
                    heads = ops.asarray(np.array(self.heads[layer], np.int32))
                    scores = whisper.cross_scores(ops, block, x, pos, kv, heads)
                    attention.append(softmax(xp, scores[..., :columns] + mask))
                    if not by_head:
                        attention = [xp.sum(xp.concat(attention, axis=1), axis=1, keepdims=True)]
                if layer >= max(self.heads) and not any(item.scored for item in items):
                    break
                x = whisper.decoder_block(ops, block, x, pos, None, kv)
            weights = xp.concat(attention, axis=1)
            rows = np.minimum(firsts[:, None] + np.arange(sizes[:, 0].max()), ids.shape[1] - 1)
            rows = (rows + ids.shape[1] * np.arange(len(items))[:, None]).astype(np.int32)
            summed = xp.take(
                xp.reshape(xp.sum(weights, axis=1), (-1, columns)), ops.asarray(rows.ravel()), axis=0
            )
            frames = ops.start_download(ops.token_frames(xp.reshape(summed, (*rows.shape, columns)), sizes))
            scored = (np.arange(rows.shape[1]) < sizes[:, :1] - 1) & [[item.scored] for item in items]
            parts = self.logprobs(
                xp.reshape(x, (-1, x.shape[2])), rows[scored], ids.ravel()[rows[scored] + 1]
            )
            heads_apart = ops.to_numpy(weights) if by_head else weights

        def answers() -> Iterator[tuple[Array, Array]]:
            logprobs = np.zeros(rows.shape, ops.wide)
            logprobs[scored] = np.concatenate([[], *(wait() for wait in parts)])
            for i, item in enumerate(items):
                where = heads_apart[i, :, : ends[i], : sizes[i, 1]] if item.wants_attention else None
                yield logprobs[i, : len(item.text)], frames()[i, : len(item.text)] if where is None else where

        return answers()

    def logprobs(self, states: Array, rows: Array, tokens: Array) -> list[Callable[[], Array]]:
        """Downloads of these tokens' log-probabilities among the text tokens, after these rows of states."""
        ops, xp, decoder, controls = self.ops, self.ops.xp, self.weights.decoder, self.controls
        downloads = []
        for part in (slice(start, start + LOGIT_ROWS) for start in range(0, len(rows), LOGIT_ROWS)):
            logits = ops.logits(xp.take(states, ops.asarray(rows[part]), axis=0), decoder.norm, decoder.head)
            ids = xp.arange(logits.shape[1])
            logits = xp.where((ids < controls.eot) | (ids >= controls.timestamp_end), logits, -np.inf)
            chosen = ops.asarray(tokens[part, None].astype(np.int64))
            downloads.append(
                ops.start_download(xp.take_along_axis(log_softmax(xp, logits), chosen, axis=1)[:, 0])
            )
        return downloads


def first_logits(ops: Ops, w: whisper.TextDecoder, audio: Array, tokens: Array) -> Array:  # -> [B,V]
    encoded = Encoded(audio, positions(ops, 1, audio.shape[0])[0, :])
    x = final(whisper.states(ops, w, tokens, positions(ops, *tokens.shape), None, repeat(encoded)))
    return ops.logits(x[:, 0, :], w.norm, w.head)
