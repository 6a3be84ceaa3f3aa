"""Each chunk's language, and the phrases within a chunk that are in another one."""

from collections import deque

import numpy as np

from ..engine import Work
from ..reference.arrays import Array
from ..reference.mel import WINDOW_FRAMES
from ..transcript import Segment
from ..transcription.chunks import SPEECH, Chunk
from ..transcription.longform import Transcription
from .decoding import Decoding

CLEAR = 0.8  # a probability that settles a language
ENOUGH, NEW = 200, 300  # frames of speech that can show a change of language, and a new language


def probabilities(decoding: Decoding, encoded: Array, rows: Array) -> Work[Array]:
    return (yield decoding.batched(decoding.passes.detect_language, (encoded, rows)))


def detect(decoding: Decoding, chunk: Chunk, encoded: Array) -> Work[tuple[Array, Array]]:
    """The chunk's probability of each language, and a mask of its frames that seem to be in another.

    In one pass, the decoder listens to the whole window and to each phrase's encoder states alone. For a
    long chunk, a sixth of the states tell as much as all of them.
    """
    phrases, mask = np.array(chunk.phrases), np.zeros(len(chunk), bool)
    long = phrases[np.diff(phrases)[:, 0] >= ENOUGH // 2]
    spans = np.array([(0, WINDOW_FRAMES), *(long if len(long) > 1 else [])])
    states = np.linspace(spans[:, 0], spans[:, 1] - 1, 250 if len(chunk) > 1000 else 1500, axis=1) // 2
    found = yield from probabilities(decoding, encoded, states.astype(int))
    p, odds, main = found[0], found[1:], found[0].argmax()
    evidence = np.diff(spans[1:])[:, 0] @ (odds > CLEAR)
    evidence[main] = 0
    if evidence.max() >= ENOUGH:
        other = evidence.argmax()
        telling = odds[:, [main, other]].max(axis=1) > 0.5
        spans, foreign = chunk.frames[long[telling] - [0, 1]], odds[telling, other] > odds[telling, main]
        for start, stop in phrases:  # one that tells nothing goes with the nearest that does
            middle = chunk.frames[(start + stop) // 2]
            mask[start:stop] = foreign[np.maximum(spans[:, 0] - middle, middle - spans[:, 1]).argmin()]
    return p, mask & ~mask.all()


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
        p, _ = yield from detect(self.decoding, chunk, encoded)
        self.votes.append(len(chunk) * p)
