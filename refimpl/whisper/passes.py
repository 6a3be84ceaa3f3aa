"""What a recording may need of the model besides decoding. Each pass takes a batch of needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..backend import Ops
from ..reference import whisper
from ..reference.arrays import Array
from ..reference.layers import final, positions
from ..reference.ops import log_softmax, softmax
from ..transcription.features import Window, features
from .alignment import dtw, token_weights
from .tokenizer import Controls


class Identify(NamedTuple):
    """Asks for each language's probability. They sum to less than 1 where the model hears no speech."""

    encoded: Array


class Reread(NamedTuple):
    """Asks for a `Reading` of known text."""

    encoded: Array
    opening: list[int]  # the tokens from `sot` to the task
    text: list[int]
    frames: int = 0  # of content, if the text is to be placed in time


class Reading(NamedTuple):
    logprobs: np.ndarray[Any, Any]  # of each text token, among the text tokens
    starts: np.ndarray[Any, Any]  # of each text token, and of the end; in seconds, within the window


@dataclass(frozen=True)
class Passes:
    ops: Ops
    weights: whisper.Whisper
    controls: Controls
    heads: dict[int, list[int]]  # the cross-attention heads that follow the speech, by layer

    def encode(self, windows: Sequence[Window]) -> list[Array]:
        ops, encoder = self.ops, self.weights.encoder
        with ops.active():
            encoded = ops.graphed(
                whisper.encode, encoder, ops.narrow(features(ops, windows, encoder.mel_bins))
            )
            return [row.copy() for row in encoded]  # or one slow window would keep the whole batch alive

    def identify(self, needs: Sequence[Identify]) -> list[np.ndarray[Any, Any]]:
        ops, decoder, ids = self.ops, self.weights.decoder, self.controls.languages
        with ops.active():
            memory: Any = whisper.cross_kv(ops, decoder, ops.xp.stack([need.encoded for need in needs]))
            tokens = ops.xp.full((len(needs), 1), self.controls.sot, ops.xp.int32)
            x = final(whisper.states(ops, decoder, tokens, positions(ops, len(needs), 1), None, memory))
            p = softmax(ops.xp, ops.logits(x[:, 0], decoder.norm, decoder.head))
            return list(ops.to_numpy(p[:, ids.start : ids.stop]).astype(np.float64))

    def reread(self, needs: Sequence[Reread]) -> list[Reading]:
        ops, decoder, eot = self.ops, self.weights.decoder, self.controls.eot
        skip = len(needs[0].opening)
        ends = [skip + len(need.text) + 2 for need in needs]
        ids = np.full((len(needs), max(ends)), eot, np.int32)  # no position sees the padding after it
        for row, (need, end) in enumerate(zip(needs, ends)):
            ids[row, : end - 1] = [*need.opening, self.controls.no_timestamps, *need.text]
        with ops.active():
            tokens = ops.asarray(ids)
            x, weights = self.listen(needs, tokens, ends)
            logprobs = []
            for row, end in enumerate(ends):
                logits = ops.logits(x[row, skip : end - 2], decoder.norm, decoder.head)[:, :eot]
                chosen = ops.xp.arange(len(logits)), tokens[row, skip + 1 : end - 1]
                logprobs.append(log_softmax(ops.xp, logits)[chosen])
            scores = [ops.to_numpy(row) for row in logprobs]
            fits = [ops.to_numpy(fit[skip:-1]) if fit.size else None for fit in weights]
        return [Reading(a, np.zeros(0) if b is None else dtw(-b) / 50) for a, b in zip(scores, fits)]

    def listen(
        self, needs: Sequence[Reread], tokens: Array, ends: Sequence[int]
    ) -> tuple[Array, list[Array]]:
        """The last states, and how well each token fits each time: [T, frames / 2] for each need."""
        ops, decoder, pos = self.ops, self.weights.decoder, positions(self.ops, *tokens.shape)
        totals = [
            ops.xp.zeros((end, max(n.frames // 2, n.frames > 0)), ops.wide) for n, end in zip(needs, ends)
        ]
        memory = list(whisper.cross_kv(ops, decoder, ops.xp.stack([need.encoded for need in needs])))
        for layer, x in enumerate(whisper.states(ops, decoder, tokens, pos, None, memory)):
            if layer in self.heads and any(total.size for total in totals):
                scores = whisper.cross_scores(ops, decoder.blocks[layer], x, pos, memory[layer])
                for row, total in zip(scores[:, self.heads[layer]], totals):
                    if total.size:
                        total += token_weights(ops.xp, row[:, : len(total), : total.shape[1]])
        return x, totals
