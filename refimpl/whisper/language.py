"""Each chunk's language, and the phrases within a chunk that are in another one."""

from collections import deque

import numpy as np

from ..engine import Work
from ..reference.arrays import Array
from ..transcript import Segment
from ..transcription.chunks import PHRASE, SPEECH, Chunk
from ..transcription.longform import Transcription
from .decoding import Decoding

CLEAR = 0.8  # a probability that settles a language
ENOUGH, NEW = 200, 300  # frames of speech that can show a change of language, and a new language
TRACE = 0.005  # the probability that a few seconds of a second language give it in a chunk, at least
SWITCH = 1.5  # nats that a change of language costs in a clear pause


def detect(decoding: Decoding, encoded: Array) -> Work[Array]:
    """From all the states: turbo keeps the language in a few of them, and without those it says English."""
    return (yield decoding.batched(decoding.passes.detect_language, (encoded, np.arange(1500)[None])))[0]


def foreign_frames(decoding: Decoding, chunk: Chunk, encoded: Array, p: Array, heard: Array) -> Work[Array]:
    """A mask of the phrases that are in the chunk's second likeliest language, if that is really spoken.

    Each phrase is encoded by itself, which takes a pass or two in all, so there must be grounds for it:
    the language is spoken elsewhere in the recording, or it has no rival for second place, or the decoder
    finds it in some phrases' share of the chunk's own states. That last test is blind in turbo.
    """
    passes, nothing = decoding.passes, np.zeros(len(chunk), bool)
    (other, main), phrases = np.argsort(p)[-2:], np.array(chunk.phrases)
    lengths = np.diff(phrases)[:, 0]
    long = lengths >= ENOUGH // 2
    share = p[other] / max(1 - p[main], 1e-9)  # an accent spreads the rest over many languages
    if long.sum() < 2 or not (heard[other] or (p[other] > TRACE and share > 1 / 4)):
        return nothing

    def listen(states: Array, rows: Array) -> Work[Array]:
        odds = np.log((yield decoding.batched(passes.detect_language, (states, rows))) + 1e-4)
        evidence = np.zeros(len(phrases))
        evidence[long] = (odds[:, other] - odds[:, main]) * np.minimum(lengths[long] / NEW, 1)
        mask = viterbi(evidence, SWITCH + chunk.cut_costs[phrases[:, 0]] / 30).repeat(lengths)
        return mask & (ENOUGH <= mask.sum() <= len(chunk) - ENOUGH)

    if not heard[other] and share < CLEAR:
        rows = np.linspace(phrases[long, 0], phrases[long, 1] - 1, PHRASE // 2, axis=1).astype(int) // 2
        if not (yield from listen(encoded, rows)).any():
            return nothing
    states = yield decoding.batched(
        passes.encode_phrases, [decoding.window(chunk[a:b]) for a, b in phrases[long]]
    )
    return (yield from listen(states, np.arange(states.shape[0]).reshape(long.sum(), -1)))


def viterbi(log_odds: Array, change_costs: Array) -> Array:
    """The likeliest booleans, given each one's log-odds and the cost of its differing from the one before."""
    paths: list[tuple[float, list[bool]]] = [(0, []), (0, [])]  # the best that end in False, and in True
    for odds, cost in zip(log_odds, change_costs):
        before = [max(paths[new], (paths[not new][0] - cost, paths[not new][1])) for new in (False, True)]
        paths = [(score + odds * new, [*path, new]) for new, (score, path) in zip((False, True), before)]
    return np.array(max(paths)[1])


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
