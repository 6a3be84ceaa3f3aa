"""Tells text that was heard from text that was invented, without the model's no-speech probability.

Music and noise sound much the same backwards, and prompt the same "Thank you." Speech does not. So
doubtful text is scored against its window and against that window reversed, and must gain by the first.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from ..audio.speech import Span
from ..engine import Work
from ..reference.arrays import Array
from ..transcript import Segment
from ..transcription.attempts import Attempt
from ..transcription.features import Window
from .take import Take

PROOF = 2.5  # nats; inventions stay below 1.5, a lone word gains 3 to 10, and a sentence about 100
BRIEF = 150  # frames
FLUENT = 20  # new pairs of tokens; an invention that the model is sure of has about 4


def frames_of(segment: Segment) -> Span:
    return round(100 * segment.start), round(100 * segment.end)


def plausible(take: Take, segment: Segment) -> bool:
    """It has a token for every 1.5 s, and a voice. A weak word may show none, but is sound beside one."""
    start, end = frames_of(segment)
    reach = 100 if 2 * len(take.survey.lively(start, end)) > end - start else 30
    return (
        take.survey.voiced(start - reach, end + reach) > 0 and 150 * len(take.text_of(segment)) > end - start
    )


def convincing(
    take: Take, window: Window, attempt: Attempt, segments: Sequence[Segment], history: Sequence[int]
) -> bool:
    """Ordinary speech is spared the second encoder pass. Inventions are short, repetitive or unsure."""
    said = pairwise(token for segment in segments for token in take.text_of(segment))
    variety = len(set(said) - set(pairwise(take.plan.preamble(history))))  # an echo of the prompt is none
    lively = len(take.survey.lively(window.seek, window.seek + window.size))
    sure = attempt.avg_logprob > -0.8 and attempt.no_speech_prob < (take.options.no_speech_threshold or 0) / 2
    # After a long prompt the no-speech probability is often high on plain speech.
    sure |= attempt.avg_logprob > -0.5 and variety >= FLUENT
    return sure and variety >= max(6, lively / 100) and any(plausible(take, s) for s in segments)


def best_run(gains: np.ndarray) -> float:
    """The most that consecutive tokens gain. Each pays a toll, since any text gains a little by chance."""
    sums = np.concatenate([[0], np.cumsum(gains - 1.0)])
    return float((sums - np.minimum.accumulate(sums)).max())


def supported(
    take: Take,
    window: Window,
    encoded: Array,
    attempt: Attempt,
    segments: list[Segment],
    history: Sequence[int],
) -> Work[list[Segment]]:
    if take.options.no_speech_threshold is None or not segments:
        return segments
    convinced = convincing(take, window, attempt, segments, history)
    clear = [plausible(take, segment) for segment in segments]
    if convinced and all(clear):
        return segments
    heard = (yield from take.reread(encoded, segments)).logprobs

    def against(other: Window) -> Work[np.ndarray]:
        return heard - (yield from take.reread((yield take.encoding(other)), segments)).logprobs

    gains = yield from against(window._replace(backwards=True))
    if not convinced and best_run(gains) < PROOF:
        # "Mom" and "wow" are the same backwards too. One brief sound need only differ from silence.
        brief = 0 < len(take.survey.lively(window.seek, window.seek + window.size)) < BRIEF
        if not brief or attempt.no_speech_prob > take.options.no_speech_threshold or heard.mean() < -1.5:
            return []
        gains = yield from against(window._replace(seek=take.frames + 10))
        if best_run(gains) < PROOF:
            return []
    shares = np.split(gains, list(accumulate(len(take.text_of(segment)) for segment in segments)))
    return [
        segment for segment, sure, own in zip(segments, clear, shares) if sure or best_run(own) >= PROOF / 2
    ]
