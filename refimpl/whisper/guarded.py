"""The default way to settle a window: nothing invented, nothing looping, nothing left out, times in order."""

from collections.abc import Sequence
from dataclasses import replace

from ..audio.speech import Span
from ..engine import Work
from ..reference.arrays import Array
from ..transcript import Segment, Word
from ..transcription.attempts import Attempt, cut, without_loop
from ..transcription.features import Window
from .gate import frames_of, supported
from .take import Take
from .words import find_invention

DIVISIBLE = 800  # frames; a shorter window is not cut in two
MISSED_VOICE = 20  # voiced frames, or about 1.5 s of speech, that no segment may leave out
CONTINUATIONS = {bytes([byte]) for byte in range(0x80, 0xC0)}  # of a character, in UTF-8
HURRIED = 25  # characters a second; a segment that is faster has its times wrong


def settle_guarded(
    take: Take, span: Span, history: Sequence[int], spoken: float
) -> Work[Sequence[Segment | Span]]:
    options, survey, window = take.options, take.survey, take.window(*span)
    encoded = yield from take.hear(window)
    attempt = yield from take.attempt(window, encoded, history, 0)
    if not attempt.stands(options) and not really_repeats(take, window, attempt):
        if not survey.voiced(*span):  # music is not worth five retries
            trial, _ = draft(take, window, attempt)
            if not (yield from supported(take, window, encoded, attempt, trial, history)):
                return []
        # Speech may really repeat, and a retry would pass by leaving some out. Halves settle it honestly.
        if attempt.repeats(options) and window.size > DIVISIBLE:
            return survey.halves(*span)
        attempt = yield from retry(take, window, encoded, history, attempt)
    drafted, unfinished = draft(take, window, attempt)
    if history and not all(map(paced, drafted)):  # wrong times would hide what was skipped as already said
        fresh = yield from take.attempt(window, encoded, [], 0)
        other = draft(take, window, fresh)
        if not (fresh.unsure(options) or fresh.repeats(options)) and other[0] and all(map(paced, other[0])):
            attempt, (drafted, unfinished), history = fresh, other, []
    segments = yield from supported(take, window, encoded, attempt, drafted, history)
    if not segments and history and survey.voiced(*span):  # the model skips what it thinks it has said
        take.encoded[window] = encoded
        return (yield from settle_guarded(take, span, [], spoken))
    if not segments:  # music that fills most of a window can hide the speech in it
        return survey.halves(*span) if window.size > 2 * DIVISIBLE and missed(take, *span) else []
    unfinished = unfinished and segments[-1] is drafted[-1]
    settled = with_gaps(take, span, up_to_pause(take, span, segments) if unfinished else segments, unfinished)
    if options.word_timestamps:
        return (yield from with_words(take, window, encoded, settled, spoken))
    return settled


def really_repeats(take: Take, window: Window, attempt: Attempt) -> bool:
    """A loop runs on, or says more than there was time for. "No, no, no" does neither."""
    if window.size > DIVISIBLE or not attempt.stopped or attempt.unsure(take.options):
        return False
    lively = take.survey.lively(window.seek, window.seek + window.size)
    return len(take.plan.tokenizer.decode(attempt.tokens)) < HURRIED * len(lively) / 100


def retry(
    take: Take, window: Window, encoded: Array, history: Sequence[int], first: Attempt
) -> Work[Attempt]:
    """The first attempt that stands. If none does, the best one, where openai-whisper takes the hottest."""
    attempts, history = [first], [] if first.repeats(take.options) else history  # it may feed the loop
    for n in range(1, len(take.options.temperature)):
        attempts.append((yield from take.attempt(window, encoded, history, n)))
        if attempts[-1].stands(take.options):
            return attempts[-1]
    return max(attempts, key=lambda attempt: (not attempt.repeats(take.options), attempt.avg_logprob))


def draft(take: Take, window: Window, attempt: Attempt) -> tuple[list[Segment], bool]:
    """Segments inside the window, each with text and length; and whether the model stopped short."""
    tokenizer, seek, size = take.plan.tokenizer, window.seek, window.size
    zero = tokenizer.controls.timestamp_begin
    if not attempt.stopped and attempt.repeats(take.options):
        attempt = replace(attempt, tokens=without_loop(attempt.tokens, tokenizer.controls.eot))
    pieces, advance, rest, closed = cut(attempt.tokens, zero, size)
    unfinished = not closed and advance < size and len(take.survey.lively(seek + advance, seek + size)) > 50
    if attempt.stopped and not unfinished and tokenizer.to_bytes(rest):  # it will not be decoded again
        pieces.append((advance, size, rest))
    segments: list[Segment] = []
    for start, end, ids in pieces:
        start, end = tightened(take, seek + min(start, size), seek + min(end, size))
        if segments and (start >= end or tokenizer.to_bytes(ids)[:1] in CONTINUATIONS):
            last = segments.pop()  # this one has no time of its own, or finishes a character
            start, end, ids = frames_of(last)[0], max(end, frames_of(last)[1]), last.tokens + ids
        if any(map(str.isalnum, text := tokenizer.decode(ids))):
            start, end = (start, end) if start < end else (seek, seek + size)
            segments.append(attempt.segment(seek, start - seek, end - seek, text, ids))
    return segments, unfinished


def tightened(take: Take, start: int, end: int) -> Span:
    """Whisper lets a segment start where the last one ended, whatever lies between."""
    lively = take.survey.lively(start, end)
    if len(lively) < 20:
        return start, end
    first, last = int(lively[0]), int(lively[-1])
    return first if first - start > 30 else start, last + 10 if end - last > 50 else end


def paced(segment: Segment) -> bool:
    return len(segment.text) < HURRIED * max(segment.end - segment.start, 1)


def missed(take: Take, start: int, stop: int) -> bool:
    """The model's times are rough, so the edges do not count."""
    return stop - start > 150 and take.survey.voiced(start + 30, stop - 30) >= MISSED_VOICE


def up_to_pause(take: Take, span: Span, segments: list[Segment]) -> list[Segment]:
    """Going on from a rough time inside a phrase would lose or double a word, so go back to a pause."""
    for count in range(len(segments), 0, -1):
        start, end = frames_of(segments[count - 1])
        if (pause := take.survey.pause_near(end, *span)) and pause > max(start, span[0] + DIVISIBLE):
            return [*segments[: count - 1], replace(segments[count - 1], end=pause / 100)]
    return segments


def with_gaps(take: Take, span: Span, segments: Sequence[Segment], unfinished: bool) -> list[Segment | Span]:
    """The segments, and between them the speech that they passed over."""
    settled: list[Segment | Span] = []
    reached, trusted = span[0], True
    for segment in segments:
        start, end = frames_of(segment)
        if trusted and paced(segment) and missed(take, reached, start):
            settled.append((reached, start))
        settled.append(segment)
        reached, trusted = end, paced(segment)
    if unfinished or (trusted and missed(take, reached, span[1])):
        settled += take.survey.sounding([(reached, span[1])])
    return settled


def with_words(
    take: Take, window: Window, encoded: Array, settled: list[Segment | Span], spoken: float
) -> Work[list[Segment | Span]]:
    """Adds word times. They move neither the text nor the next window."""
    segments = [item for item in settled if isinstance(item, Segment)]
    yield from take.add_words(window, encoded, segments, spoken)
    stop, silence = window.seek + window.size, take.options.hallucination_silence_threshold
    found = None if silence is None else find_invention(segments, window.size, take.frames, spoken, silence)
    if found:
        settled = settled[: next(i for i, item in enumerate(settled) if item is segments[found[0]])]
        resume = max(
            found[1], window.seek + 1, *(frames_of(s)[1] if isinstance(s, Segment) else s[1] for s in settled)
        )
        settled += take.survey.sounding([(resume, stop)])
    now = window.seek / 100
    for i, item in enumerate(settled):
        if isinstance(item, Segment):
            limit = next((span[0] for span in settled[i:] if isinstance(span, tuple)), stop) / 100
            now = put_in_order(item, now, limit)
        else:
            now = item[1] / 100
    return settled


def put_in_order(segment: Segment, now: float, limit: float) -> float:
    """Keeps every time between `now` and `limit`, and none before the last. Gives the segment's end."""
    parts: Sequence[Word | Segment] = segment.words if segment.words else [segment]
    for part in parts:
        part.start = now = min(max(round(part.start, 2), now), limit)
        part.end = now = min(max(round(part.end, 2), now), limit)
    if segment.words:
        segment.start, segment.end = segment.words[0].start, now
    return now
