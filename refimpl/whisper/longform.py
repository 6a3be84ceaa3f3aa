"""Fills batches with windows from all lanes of all recordings, and gives out segments in order.

What shares a batch depends on the inputs and the batch size alone, never on timing, so two runs agree.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any

from ..audio import SAMPLE_RATE, Recording, read_ahead
from ..engine import Decoder, Job, Request
from ..transcript import Event, Progress, Segment, Transcript
from ..transcription.features import Window
from .passes import Identify, Need, Reread, Work
from .seek import follow
from .take import Lane, Plan, Take, divide

REREADS = 4  # in a batch: each holds a window's cross-attention keys and scores


@dataclass(eq=False)
class Report:
    """What has been said of one input so far."""

    index: int
    take: Take
    unstarted: deque[Lane] = field(default_factory=deque)
    unfinished: deque[Lane] = field(default_factory=deque)
    segments: list[Segment] = field(default_factory=list)
    left: int = -1

    def news(self) -> Iterator[Event]:
        take, duration = self.take, len(self.take.recording) / SAMPLE_RATE
        while self.unfinished:
            lane = self.unfinished[0]
            for segment in lane.ready:
                segment.id = len(self.segments)
                self.segments.append(segment)
                yield self.index, segment
            lane.ready.clear()
            if not lane.done:
                break
            self.unfinished.popleft()
        if (left := sum(lane.left for lane in self.unfinished)) != self.left:
            done = 0.0 if self.left < 0 and left else duration - left / 100
            self.left = left
            yield self.index, Progress(done, duration)
        if not self.unfinished:
            take.recording.close()
            text = "".join(segment.text for segment in self.segments)
            language = take.language if text or take.options.sequential else take.options.language
            yield self.index, Transcript(text, self.segments, language, duration)


class Engine:
    """One call's schedule. `places` is the most windows that are decoded at once."""

    def __init__(self, plan: Plan, places: int) -> None:
        self.plan, self.places, self.ops = plan, places, plan.passes.ops
        self.reports: list[Report] = []
        self.waiting: dict[Work[Any], Need] = {}
        self.decoding: dict[Job, Work[Any]] = {}

    def run(
        self, audios: Iterable[Any], lend: Callable[[int], AbstractContextManager[Decoder]]
    ) -> Iterator[Event]:
        """`lend` gives a decoder of so many places."""
        with ExitStack() as stack:
            stack.callback(self.close)
            rate, batch = self.plan.options.sample_rate, self.places * self.ops.on_gpu
            inputs = enumerate(stack.enter_context(closing(read_ahead(audios, rate, gpu_batch=batch))))
            yield from self.open(inputs, self.places)
            if not self.reports:
                return
            decoder = stack.enter_context(lend(min(self.unstarted, self.places)))
            while self.reports:
                if decoder.room:
                    self.refill(decoder.places - len(self.decoding) - len(self.waiting))
                    self.serve(decoder)
                for job in decoder.advance():
                    self.resume(self.decoding.pop(job), job)
                for report in self.reports:
                    yield from report.news()
                self.reports = [report for report in self.reports if report.unfinished]
                yield from self.open(inputs, decoder.room)

    def close(self) -> None:
        for report in self.reports:
            report.take.recording.close()

    @property
    def unstarted(self) -> int:
        return sum(len(report.unstarted) for report in self.reports)

    def open(self, inputs: Iterator[tuple[int, Recording | Exception]], lanes: int) -> Iterator[Event]:
        """Take inputs until so many lanes are ready to start."""
        while (wanted := lanes - self.unstarted) > 0:
            fresh = []
            while wanted > 0 and (item := next(inputs, None)):
                index, recording = item
                if isinstance(recording, Exception):
                    yield index, recording
                    continue
                fresh.append(report := Report(index, Take(self.plan, recording)))
                self.reports.append(report)
                wanted -= report.take.likely_lanes
            if not fresh:
                return
            divide(self.plan, [report.take for report in fresh])
            for report in fresh:
                report.unstarted, report.unfinished = deque(report.take.lanes), deque(report.take.lanes)
                yield from report.news()
            self.reports = [report for report in self.reports if report.unfinished]

    def refill(self, count: int) -> None:
        """Start lanes, earliest first. Their recordings' languages are found before that."""
        starting: list[tuple[Take, Lane]] = []
        for report in self.reports:
            while report.unstarted and len(starting) < count:
                starting.append((report.take, report.unstarted.popleft()))
        self.complete(take.detect_language() for take in dict(starting) if take.language is None)
        for take, lane in starting:
            self.resume(follow(take, lane), None)

    def complete(self, works: Iterable[Work[Any]]) -> None:
        """Run work that decodes nothing to its end. Whatever else waits shares its batches."""
        for work in works:
            self.resume(work, None)
        passes, size = self.plan.passes, self.ops.windows
        kinds: dict[type, tuple[Callable[[Any], list[Any]], int]] = {
            Window: (passes.encode, size),
            Identify: (passes.identify, size),
            Reread: (passes.reread, min(size, REREADS)),
        }
        while any(type(need) in kinds for need in self.waiting.values()):
            for kind, (answer, most) in kinds.items():
                while group := [work for work, need in self.waiting.items() if type(need) is kind][:most]:
                    for work, result in zip(group, answer([self.waiting.pop(work) for work in group])):
                        self.resume(work, result)

    def serve(self, decoder: Decoder) -> None:
        self.complete(())
        requests = {work: need for work, need in self.waiting.items() if isinstance(need, Request)}
        self.decoding |= zip(decoder.add(list(requests.values())), requests)
        self.waiting.clear()

    def resume(self, work: Work[Any], answer: Any) -> None:
        with suppress(StopIteration):
            self.waiting[work] = work.send(answer)
