"""What transcription needs of the model besides decoding. The scheduler runs each pass on a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..backend import Ops
from ..engine import Scheduler
from ..reference import whisper
from ..reference.arrays import Array
from ..reference.layers import final, positions
from ..reference.ops import log_softmax, softmax
from ..transcription.features import Window, features
from .tokenizer import Controls


class Forced(NamedTuple):
    """Known text to feed to the decoder."""

    encoded: Array
    prompt: list[int]
    text: list[int]
    frames: int  # of content in the window
    scored: bool = True  # whether the log-probabilities are wanted; they take a row of logits for each token
    by_head: bool = False  # whether the heads' attention is wanted apart, or summed


@dataclass(frozen=True, eq=False)
class Passes:
    ops: Ops
    scheduler: Scheduler
    weights: whisper.Whisper
    controls: Controls
    heads: dict[int, list[int]]  # the cross-attention heads that follow the speech, by layer
    silence: list[Array] = field(default_factory=list)  # holds its encoding, once that has been needed

    def encode(self, windows: Sequence[Window]) -> list[Array]:
        ops, encoder = self.ops, self.weights.encoder
        with ops.active():
            mels = ops.narrow(features(ops, windows, encoder.mel_bins))
            encoded = ops.graphed(whisper.encode, encoder, mels)
            # Copies, or one slow window would keep the whole batch alive.
            return [ops.xp.stack([encoded[i, ...]])[0, ...] for i in range(len(windows))]

    def detect_language(self, items: Sequence[tuple[Array, Array]]) -> list[Array]:
        """An item is an encoded window and [N,S] indices. Each of the N listens to its S states alone.

        Gives [N, languages] probabilities. Cross-attention's keys and values cost in proportion to S.
        """
        ops, xp, decoder, ids = self.ops, self.ops.xp, self.weights.decoder, self.controls.languages
        results: dict[int, Array] = {}
        for size in {rows.shape[1] for _, rows in items}:
            group = {i: item for i, item in enumerate(items) if item[1].shape[1] == size}
            with ops.active():
                parts = [xp.take(x, ops.asarray(i.astype("i").ravel()), axis=0) for x, i in group.values()]
                audio = xp.reshape(xp.concat(parts), (-1, size, parts[0].shape[1]))
                tokens = ops.asarray(np.full((audio.shape[0], 1), self.controls.sot, np.int32))
                kv = whisper.cross_kv(ops, decoder, audio)
                x = final(whisper.states(ops, decoder, tokens, positions(ops, *tokens.shape), None, kv))
                logits = ops.logits(x[:, 0, :], decoder.norm, decoder.head)
                logits = ops.to_numpy(logits[:, ids.start : ids.stop])
            edges = np.cumsum([len(rows) for _, rows in group.values()])
            results |= zip(group, np.split(softmax(np, logits.astype(np.float64)), edges))
        return [results[i] for i in range(len(items))]

    def teacher_force(self, items: Sequence[Forced]) -> list[tuple[Array, Array]]:
        """Each text's log-probabilities, and the [H,T,S] attention of all its positions over the content."""
        ops, xp, decoder = self.ops, self.ops.xp, self.weights.decoder
        ends = [len(item.prompt) + len(item.text) + 1 for item in items]
        ids = np.full((len(items), max(ends)), self.controls.eot, np.int32)  # no position sees its padding
        for row, item, end in zip(ids, items, ends):
            row[: end - 1] = item.prompt + item.text
        sizes = np.array([max(item.frames // 2, 1) for item in items])
        by_head, attention = any(item.by_head for item in items), list[Array]()
        with ops.active():
            content = np.arange(sizes.max()) < sizes[:, None, None, None]
            mask = ops.asarray(np.where(content, 0, -np.inf).astype(ops.wide))
            tokens, pos = ops.asarray(ids), positions(ops, *ids.shape)
            x = next(whisper.states(ops, decoder, tokens, pos, None, ()))
            audio = self.scheduler.batches.cross_kv([item.encoded for item in items])
            for layer, (block, kv) in enumerate(zip(decoder.blocks, audio)):
                if layer in self.heads:
                    heads = ops.asarray(np.array(self.heads[layer], np.int32))
                    scores = xp.take(whisper.cross_scores(ops, block, x, pos, kv), heads, axis=1)
                    attention.append(softmax(xp, scores[..., : int(sizes.max())] + mask))
                    if not by_head:
                        attention = [xp.sum(xp.concat(attention, axis=1), axis=1, keepdims=True)]
                if layer >= max(self.heads) and not any(item.scored for item in items):
                    break
                x = whisper.decoder_block(ops, block, x, pos, None, kv)
            logprobs = [self.logprobs(x[i, ...], item) for i, item in enumerate(items)]
            weights = ops.to_numpy(xp.concat(attention, axis=1))
            return [(ops.to_numpy(p), weights[i, :, : ends[i], : sizes[i]]) for i, p in enumerate(logprobs)]

    def logprobs(self, states: Array, item: Forced) -> Array:
        """Of each token among the text tokens alone. They are zero unless they were asked for."""
        ops, xp, decoder, controls = self.ops, self.ops.xp, self.weights.decoder, self.controls
        if not item.scored:
            return ops.asarray(np.zeros(len(item.text), ops.wide))
        first = len(item.prompt) - 1
        logits = ops.logits(states[first : first + len(item.text), :], decoder.norm, decoder.head)
        ids = xp.arange(logits.shape[1])
        logits = xp.where((ids < controls.eot) | (ids >= controls.timestamp_end), logits, -np.inf)
        chosen = ops.asarray(np.array(item.text, np.int64)[:, None])
        return xp.take_along_axis(log_softmax(xp, logits), chosen, axis=1)[:, 0]
