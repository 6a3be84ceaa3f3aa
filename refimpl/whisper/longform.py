"""Fills batches with windows from all lanes of all recordings, and gives out segments in order.

What shares a batch depends on the inputs and the batch size alone, never on timing, so two runs agree.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from ..audio import SAMPLE_RATE, Recording, read_ahead
from ..engine import Client, Scheduler, Task, Work
from ..transcript import Event, Progress, Segment, Transcript
from .seek import follow
from .take import Lane, Plan, Take, divide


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


def complete(client: Client, works: Iterable[Work[Any]]) -> None:
    for task in [client.submit(work) for work in works]:
        while not task.done:
            client.step()
        task.result()


class Engine:
    """One call's schedule. `batch_size` is the most windows that are decoded at once."""

    def __init__(self, plan: Plan, scheduler: Scheduler, batch_size: int) -> None:
        self.plan, self.scheduler, self.batch_size = plan, scheduler, batch_size
        self.reports: list[Report] = []

    def run(self, audios: Iterable[Any]) -> Iterator[Event]:
        with ExitStack() as stack:
            stack.callback(self.close)
            rate, batch = self.plan.options.sample_rate, self.batch_size * self.scheduler.ops.on_gpu
            inputs = enumerate(stack.enter_context(closing(read_ahead(audios, rate, gpu_batch=batch))))
            client, tasks = stack.enter_context(self.scheduler.client(self.batch_size)), list[Task[None]]()
            yield from self.open(inputs, self.batch_size)
            while self.reports:
                tasks += self.refill(client, self.batch_size - len(tasks))
                client.step()
                tasks = [task for task in tasks if not task.done or task.result()]
                for report in self.reports:
                    yield from report.news()
                self.reports = [report for report in self.reports if report.unfinished]
                yield from self.open(inputs, self.batch_size - len(tasks))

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

    def refill(self, client: Client, count: int) -> list[Task[None]]:
        """Start lanes, earliest first. Their recordings' languages are found before that."""
        starting: list[tuple[Take, Lane]] = []
        for report in self.reports:
            while report.unstarted and len(starting) < count:
                starting.append((report.take, report.unstarted.popleft()))
        complete(client, [take.detect_language() for take in dict(starting) if take.language is None])
        return [client.submit(follow(take, lane)) for take, lane in starting]
