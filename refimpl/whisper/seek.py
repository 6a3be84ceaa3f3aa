"""The seek loop of one lane, and openai-whisper's way to settle a window. guarded.py has the default."""

from collections import deque
from collections.abc import Sequence
from typing import TypeAlias

from ..audio.speech import Span
from ..engine import Work
from ..transcript import Segment
from ..transcription.attempts import cut
from .guarded import settle_guarded
from .take import Lane, Take
from .words import find_invention

Settled: TypeAlias = Sequence[Segment | Span]  # in order: what is final, and what is still to be decoded


def follow(take: Take, lane: Lane) -> Work[None]:
    options, plan = take.options, take.plan
    settle = settle_sequential if options.sequential else settle_guarded
    opens = not options.carry_initial_prompt and lane is take.lanes[0]
    history, spoken = list(plan.prompt) if opens else [], 0.0
    queue: deque[Segment | Span] = deque(lane.spans)
    while queue:
        item = queue.popleft()
        if isinstance(item, Segment):
            lane.ready.append(item)
            # Text that needed a high temperature would lead the next window astray.
            remembered = options.condition_on_previous_text and item.temperature <= 0.5
            history = (history + item.tokens)[-plan.room :] if remembered else []
            spoken = item.words[-1].end if item.words else spoken
            continue
        settled = yield from settle(take, item, history, spoken)
        if not options.sequential and len(settled) > 1 and isinstance(settled[-2], Segment):
            settled = [*settled[:-1], *carried_on(take, settled[-1], queue)]
        queue.extendleft(reversed(settled))
        lane.left = min(lane.left, sum(span[1] - span[0] for span in queue if isinstance(span, tuple)))
    lane.done = True


def carried_on(take: Take, last: Segment | Span, queue: deque[Segment | Span]) -> Settled:
    """What a window left unfinished joins the spans after it, which leave the queue and are cut anew."""
    if isinstance(last, Segment):
        return [last]
    start, stop = last
    while queue and isinstance(following := queue[0], tuple) and following[0] == stop:
        stop = following[1]
        queue.popleft()
    return take.survey.spans(start, stop) if stop > last[1] else [last]


def settle_sequential(take: Take, span: Span, history: Sequence[int], spoken: float) -> Work[Settled]:
    options, tokenizer = take.options, take.plan.tokenizer
    window = take.window(*span)
    seek, size = window.seek, window.size
    encoded = yield from take.hear(window)
    for n in range(len(options.temperature)):
        attempt = yield from take.attempt(window, encoded, history, n)
        if attempt.stands(options):
            break
    pieces, advance, _, closed = cut(attempt.tokens, tokenizer.controls.timestamp_begin, size)
    segments = [attempt.segment(seek, start, end, tokenizer.decode(ids), ids) for start, end, ids in pieces]
    for segment, piece in zip(segments, pieces):  # rounded as upstream's are: its word rules compare them
        segment.start, segment.end = (seek / 100 + frame / 2 * 0.02 for frame in piece[:2])
    resume = seek + advance
    if attempt.silent(options):
        segments, resume = [], seek + size
    elif options.word_timestamps:
        yield from take.add_words(window, encoded, segments, spoken)
        silence = options.hallucination_silence_threshold
        end = next((s.words[-1].end for s in reversed(segments) if s.words), segments[-1].end)
        if not closed and end > seek / 100:  # so asking for words can change the text
            near_edge = silence is not None and seek / 100 + 30 - end <= silence
            resume = seek + size if near_edge else round(100 * end)
        if silence is not None and (found := find_invention(segments, size, take.frames, spoken, silence)):
            segments, resume = segments[: found[0]], found[1]
    for segment in segments:
        if segment.start == segment.end or not segment.text.strip():
            segment.text, segment.tokens, segment.words = "", [], []
    resume = max(resume, seek + 1)
    return [*segments, *[(resume, span[1])] * (resume < span[1])]
