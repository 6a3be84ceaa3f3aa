"""What transcription needs of the model besides decoding. The scheduler runs each pass on a batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, repeat, zip_longest
from typing import NamedTuple

import numpy as np

from ..backend import Ops
from ..engine import Scheduler
from ..reference import whisper
from ..reference.arrays import Array
from ..reference.layers import final, positions
from ..reference.ops import log_softmax, softmax
from ..reference.weights import Encoded
from ..transcription.chunks import PHRASE
from ..transcription.features import Window, features
from .tokenizer import Controls

LOGIT_ROWS = 64  # that are held at once, for each window of a batch; a row has the whole vocabulary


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
        more = 1 if run == self.encode or not self.ops.on_gpu else 2 if run == self.teacher_force else 4
        return more * self.ops.encoder_batch_size

    def encode(self, windows: Sequence[Window]) -> list[Array]:
        ops, encoder = self.ops, self.weights.encoder
        with ops.active():
            mels = ops.narrow(features(ops, windows, encoder.mel_bins))
            encoded = ops.graphed(whisper.encode, encoder, mels)
            # Copies, or one slow window would keep the whole batch alive.
            return [ops.xp.stack([encoded[i, ...]])[0, ...] for i in range(len(windows))]

    def encode_phrases(self, items: Sequence[Sequence[Window]]) -> list[Array]:
        """An item's N phrases in windows of 6 s, as [N*300,D], for their languages alone.

        In windows of 3 s, turbo takes most speech for English.
        """
        ops, encoder = self.ops, self.weights.encoder
        with ops.active():
            mels = (ops.narrow(features(ops, windows, encoder.mel_bins, PHRASE)) for windows in items)
            encoded = (whisper.encode(ops, encoder, mel) for mel in mels)
            return [ops.xp.reshape(states, (-1, states.shape[2])) for states in encoded]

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
        ops, xp = self.ops, self.ops.xp
        sequences = [[*item.prompt, *item.text, self.controls.eot] for item in items]
        ids = np.array(list(zip_longest(*sequences, fillvalue=0)), np.int32).T.copy()  # none sees its padding
        # `rows` has the positions that predict each text and its end, counted through the whole batch.
        sizes = np.array([(len(item.text) + 1, max(item.frames // 2, 1)) for item in items])
        starts = [[i * ids.shape[1] + len(item.prompt) - 1] for i, item in enumerate(items)]
        rows = np.minimum(starts + np.arange(sizes[:, 0].max()), ids.size - 1).astype(np.int32)
        scored = (np.arange(rows.shape[1]) < sizes[:, :1] - 1) & [[item.scored] for item in items]
        with ops.active():
            states, attention = self.attend(items, ops.asarray(ids), sizes[:, 1])
            parts = self.logprobs(states, rows[scored], ids.ravel()[rows[scored] + 1])
            summed = xp.reshape(xp.sum(attention, axis=1), (ids.size, -1))
            summed = xp.reshape(xp.take(summed, ops.asarray(rows.ravel()), axis=0), (*rows.shape, -1))
            frames = ops.start_download(ops.token_frames(summed, sizes))
            by_head = ops.to_numpy(attention) if any(item.wants_attention for item in items) else attention

        def answers() -> Iterator[tuple[Array, Array]]:
            logprobs = np.zeros(rows.shape, ops.wide)
            logprobs[scored] = np.concatenate([[], *(wait() for wait in parts)])
            for i, item in enumerate(items):
                if item.wants_attention:
                    yield logprobs[i, : len(item.text)], by_head[i, :, : len(sequences[i]), : sizes[i, 1]]
                else:
                    yield logprobs[i, : len(item.text)], frames()[i, : len(item.text)]

        return answers()

    def attend(self, items: Sequence[Forced], tokens: Array, lengths: Array) -> tuple[Array, Array]:
        """The last states as [B*T,D], and the alignment heads' [B,H,T,S] attention within each length.

        The heads are summed unless an item wants them apart, and the states are right only if one is scored.
        """
        ops, xp, decoder = self.ops, self.ops.xp, self.weights.decoder
        content = np.arange(lengths.max()) < lengths[:, None, None, None]
        mask, attention = ops.asarray(np.where(content, 0, -np.inf).astype(ops.wide)), list[Array]()
        pos = positions(ops, *tokens.shape)
        x = next(whisper.states(ops, decoder, tokens, pos, None, ()))
        audio = self.scheduler.batches.cross_kv([item.encoded for item in items])
        for layer, (block, kv) in enumerate(zip(decoder.blocks, audio)):
            if layer in self.heads:
                heads = ops.asarray(np.array(self.heads[layer], np.int32))
                scores = whisper.cross_scores(ops, block, x, pos, kv, heads)
                attention.append(softmax(xp, scores[..., : mask.shape[3]] + mask))
                if not any(item.wants_attention for item in items):
                    attention = [xp.sum(xp.concat(attention, axis=1), axis=1, keepdims=True)]
            if layer >= max(self.heads) and not any(item.scored for item in items):
                break
            x = whisper.decoder_block(ops, block, x, pos, None, kv)
        return xp.reshape(x, (-1, x.shape[2])), xp.concat(attention, axis=1)

    def logprobs(self, states: Array, rows: Array, tokens: Array) -> list[Callable[[], Array]]:
        """Downloads of these tokens' log-probabilities among the text tokens, after these rows of states."""
        ops, xp, decoder, controls = self.ops, self.ops.xp, self.weights.decoder, self.controls
        downloads, step = [], LOGIT_ROWS * ops.encoder_batch_size
        for part in (slice(start, start + step) for start in range(0, len(rows), step)):
            logits = ops.logits(xp.take(states, ops.asarray(rows[part]), axis=0), decoder.norm, decoder.head)
            ids, chosen = xp.arange(logits.shape[1]), ops.asarray(tokens[part, None].astype(np.int64))
            logits = xp.where((ids < controls.eot) | (ids >= controls.timestamp_end), logits, -np.inf)
            logprobs = xp.take_along_axis(log_softmax(xp, logits), chosen, axis=1)
            downloads.append(ops.start_download(logprobs[:, 0]))
        return downloads


def first_logits(ops: Ops, w: whisper.TextDecoder, audio: Array, tokens: Array) -> Array:  # -> [B,V]
    encoded = Encoded(audio, positions(ops, 1, audio.shape[0])[0, :])
    x = final(whisper.states(ops, w, tokens, positions(ops, *tokens.shape), None, repeat(encoded)))
    return ops.logits(x[:, 0, :], w.norm, w.head)
