"""How much audio is missing, and where: from timestamps if a container has them, or else from bytes."""

from typing import Any

import av

from .container import kind_of
from .source import Part

JITTER = 0.1  # seconds by which sound timestamps may stray from the count of samples
NOTICEABLE = 0.25  # a shorter gap is no sign of damage by itself
MOST_SILENCE = 3 * 3600.0  # in all, so that wild timestamps cannot fill a disk
TAGS = (b"TAG", b"APETAGEX", b"LYRICS", b"ID3", b"3DI")


class Timeline:
    """The seconds read so far, over all the parts of a file, and the places where audio was lost."""

    def __init__(self) -> None:
        self.now, self.spare = 0.0, MOST_SILENCE
        self.losses: list[tuple[float, float]] = []

    def lose(self, seconds: float) -> None:
        start = self.losses.pop()[0] if self.losses and self.now - self.losses[-1][1] < 1 else self.now
        self.losses.append((start, self.now + seconds))

    def report(self) -> str:
        places = [f"at {a:.1f} s" if b - a < 0.1 else f"from {a:.1f} to {b:.1f} s" for a, b in self.losses]
        more = f" and in {len(places) - 5} more places" * (len(places) > 5)
        return f"audio is damaged or missing {', '.join(places[:5])}{more}; the rest was read"


class StampClock:
    """Keeps to the container's timestamps, as a player does: subtitles must fit the pictures."""

    def __init__(self, timeline: Timeline, part: Part, container: Any) -> None:
        self.start, kind = (container.start_time or 0) / av.time_base, kind_of(container)
        self.timeline, self.failures, self.started = timeline, 0, False
        self.origin = timeline.now - self.start  # where timestamp 0 lies on the timeline
        self.exact = kind == "flac"
        self.longest = 60 if kind in ("mpegts", "mpeg") else MOST_SILENCE  # broadcast clocks may jump
        # These formats count from zero. A later start means a piece cut from a longer file, or lost first
        # packets. If they were lost, about `lost_bytes` come before the first good one.
        late = kind in ("flac", "matroska", "ogg") and self.start > NOTICEABLE and container.duration
        self.lost_bytes = self.start * part.size * av.time_base / container.duration if late else 0

    def in_step(self, packet: Any, frames: list[Any]) -> bool:
        gap = 0.0 if (time := frames[0].time) is None else self.origin + time - self.timeline.now
        return not self.failures and abs(gap) < JITTER

    def gap_before(self, packet: Any, frames: list[Any]) -> float:
        timeline, time = self.timeline, frames[0].time
        if not self.started and 0 < self.lost_bytes < 2 * ((packet.pos or 0) + packet.size):
            self.origin, self.failures = self.origin + self.start, 1
            # FLAC's parser joins the frames before the damage to the one after it, and stamps all as that.
            time = time and time - sum(frame.samples / frame.sample_rate for frame in frames[:-1])
        gap = 0.0 if time is None else self.origin + time - timeline.now
        damaged, started = self.failures or self.exact, self.started
        self.failures, self.started = 0, True
        if -1 < gap < (0.005 if damaged else JITTER):
            return 0.0
        if not 0 < gap <= min(self.longest, timeline.spare):  # a new clock, as where streams were joined
            self.origin -= gap
            if gap > 0 and started:
                timeline.lose(0)
            return 0.0
        if (damaged and started) or (gap > NOTICEABLE and (started or damaged)):
            timeline.lose(gap)
        timeline.spare -= gap
        return gap


class ByteClock:
    """Bare frames have no timestamps, so lost bytes are timed at the mean bit rate so far."""

    def __init__(self, timeline: Timeline, part: Part, container: Any) -> None:
        self.timeline, self.part, self.failures = timeline, part, 0
        self.tick = float(container.streams.audio[0].time_base)
        self.origin, self.end = timeline.now, 0  # `end` is the byte after the last good frame
        self.bytes, self.seconds = 0, 0.0  # in good frames

    def in_step(self, packet: Any, frames: list[Any]) -> bool:
        return bool(packet.pos == self.end)

    def gap_before(self, packet: Any, frames: list[Any]) -> float:
        if packet.pos is None:
            return 0.0
        size = len(bytes(packet).lstrip(b"\0"))  # the MP3 decoder skips zeros without a word
        self.bytes += size
        self.seconds += (packet.duration or 0) * self.tick or frames[0].samples / frames[0].sample_rate
        lost, gap = packet.pos + packet.size - size - self.end, 0.0
        if lost > 0 and (self.end or self.failures) and not self.part.peek(self.end, 8).startswith(TAGS):
            gap = lost * self.seconds / max(self.bytes, 1)
        if gap > (0.01 if self.end else NOTICEABLE):  # a captured stream starts with part of a frame
            self.timeline.lose(gap)
        self.end = packet.pos + packet.size
        return gap
