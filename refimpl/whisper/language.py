"""Each chunk's language, and the phrases within a chunk that are in another one."""

from collections import deque

import numpy as np

from ..engine import Work
from ..reference.arrays import Array
from ..transcript import Segment
from ..transcription.chunks import SPEECH, Chunk
from ..transcription.longform import Transcription
from .decoding import Decoding

ENGLISH = 0  # the first language
CLEAR = 0.8  # a probability that settles a language
ENOUGH, NEW = 200, 300  # frames of speech that can show a change of language, and a new language
TRACE = 0.005  # the probability that a few seconds of a second language give it in a chunk, at least
PHRASE_STATES = 250  # encoder states that stand for a phrase


def detect(decoding: Decoding, encoded: Array) -> Work[Array]:
    """From all the states: turbo keeps the language in a few of them, and without those it says English."""
    return (yield decoding.batched(decoding.passes.detect_language, (encoded, np.arange(1500)[None])))[0]


def foreign_frames(decoding: Decoding, chunk: Chunk, encoded: Array, p: Array) -> Work[Array]:
    """The frames whose phrases seem to be in the chunk's second likeliest language, as a mask.

    The decoder listens to each phrase's encoder states alone. That is cheap but noisy, so it only nominates.
    """
    phrases, mask = np.array(chunk.phrases), np.zeros(len(chunk), bool)
    long = phrases[np.diff(phrases)[:, 0] >= ENOUGH // 2]
    other, main = np.argsort(p)[-2:]
    if len(long) < 2 or p[other] < TRACE:
        return mask
    rows = np.linspace(long[:, 0], long[:, 1] - 1, PHRASE_STATES, axis=1).astype(int) // 2
    odds = yield decoding.batched(decoding.passes.detect_language, (encoded, rows))
    if np.diff(long)[:, 0] @ (odds[:, other] > CLEAR) >= ENOUGH:
        telling = odds[:, [main, other]].max(axis=1) > 0.5
        spans, foreign = chunk.frames[long[telling] - [0, 1]], odds[telling, other] > odds[telling, main]
        for start, stop in phrases:  # one that tells nothing goes with the nearest that does
            middle = chunk.frames[(start + stop) // 2]
            mask[start:stop] = foreign[np.maximum(spans[:, 0] - middle, middle - spans[:, 1]).argmin()]
    return mask


def find_change(decoding: Decoding, chunk: Chunk, encoded: Array, p: Array) -> Work[int]:
    """Where to cut a chunk that seems to hold two languages, or 0. Each part is then looked at again."""
    changes = np.flatnonzero(np.diff((yield from foreign_frames(decoding, chunk, encoded, p)))) + 1
    if len(changes):
        return int(changes[chunk.cut_costs[changes].argmin()])
    # To turbo most phrases seem English. But its whole window then has two languages, and hardly any third.
    second, first = np.argsort(p)[-2:]
    if ENGLISH in (first, second) and p[second] > max(0.03, 0.8 * (1 - p[first])) and len(chunk) > 4 * ENOUGH:
        return chunk.best_pause(len(chunk) // 4, 3 * len(chunk) // 4)
    return 0


def candidates(chunk: Chunk, p: Array, heard: Array) -> dict[int, float]:
    """The languages to decode a chunk in, each with a bonus to add to its text's mean log-probability.

    `heard` weighs the recording's languages so far. A new one needs enough speech, a clear detection
    and the better text.
    """
    known, first, usual = heard > 0, int(p.argmax()), int((p * heard).argmax())
    odds = np.where(np.arange(len(p)) == first, 0, p * np.where(known, 10, 1))
    if known.any() and (chunk.speech > SPEECH).sum() < NEW:
        rivals = [usual]
    elif known.any() and not known[first]:
        rivals = [first, usual] if p[first] > CLEAR or p[first] > 100 * p[usual] else [usual]
    else:
        rivals = [first, int(odds.argmax())] if odds.max() > 1 - CLEAR else [first]
    # A known language has a head start on a short chunk. A rival that is far behind is not worth decoding.
    bonuses = {i: 0.1 * np.log(p[i] + 1e-9) + 0.25 * known[i] * min(500 / len(chunk), 1) for i in rivals}
    return {i: bonus for i, bonus in bonuses.items() if bonus > max(bonuses.values()) - 0.5}


class LanguagePoll(Transcription):
    """Decodes nothing, and collects each chunk's probabilities, weighted by its length."""

    def __init__(self, decoding: Decoding) -> None:
        self.decoding, self.votes = decoding, list[Array]()

    def transcribe(self, chunk: Chunk, segments: deque[Segment]) -> Work[None]:
        encoded = yield from self.decoding.encode(chunk)
        self.votes.append(len(chunk) * (yield from detect(self.decoding, encoded)))
