"""How much audio is missing, and where: from timestamps if a container has them, or else from bytes."""

from typing import Any

import av

from .parts import Part

JITTER = 0.1  # seconds by which sound timestamps may stray from the count of samples
NOTICEABLE = 0.25  # a shorter gap is no sign of damage by itself
MOST_SILENCE = 3 * 3600.0  # in all, so that wild timestamps cannot fill a disk
TAGS = (b"TAG", b"APETAGEX", b"LYRICS", b"ID3", b"3DI")


class Timeline:
    """The seconds read so far, over all the parts of a file, and the places where audio was lost."""

    def __init__(self, name: str) -> None:
        self.name, self.now, self.spare = name, 0.0, MOST_SILENCE
        self.losses: list[tuple[float, float]] = []

    def lose(self, seconds: float) -> None:
        start = self.losses.pop()[0] if self.losses and self.now - self.losses[-1][1] < 1 else self.now
        self.losses.append((start, self.now + seconds))

    def report(self) -> str:
        places = [f"at {a:.1f} s" if b - a < 0.1 else f"from {a:.1f} to {b:.1f} s" for a, b in self.losses]
        more = f" and in {len(places) - 5} more places" * (len(places) > 5)
        return f"{self.name}: audio is damaged or missing {', '.join(places[:5])}{more}; the rest was read"


class StampClock:
    """Keeps to the container's timestamps, as a player does: subtitles must fit the pictures."""

    def __init__(self, timeline: Timeline, container: Any, kind: str, end: float | None) -> None:
        self.start = (container.start_time or 0) / av.time_base
        self.timeline, self.end, self.failed = timeline, end, False
        self.timestamp_begin = timeline.now - self.start  # where timestamp 0 lies on the timeline
        self.exact = kind == "flac"
        self.longest = 60 if kind in ("mpegts", "mpeg") else MOST_SILENCE  # broadcast clocks may jump
        self.started = False
        # These count from zero. A later start is a piece cut from a longer file, or else the first
        # packets are lost: then about so many bytes come before the first good one.
        late = kind in ("flac", "matroska", "ogg") and self.start > NOTICEABLE and container.duration
        self.lost_bytes = self.start * container.size * av.time_base / container.duration if late else 0

    def gap_before(self, packet: Any, frames: list[Any]) -> float:
        timeline, time = self.timeline, frames[0].time
        if not self.started and 0 < self.lost_bytes < 2 * ((packet.pos or 0) + packet.size):
            self.timestamp_begin, self.failed = self.timestamp_begin + self.start, True
            # FLAC's parser joins the frames before the damage to the one after it, and stamps all as that.
            time = time and time - sum(frame.samples / frame.sample_rate for frame in frames[:-1])
        gap = 0.0 if time is None else self.timestamp_begin + time - timeline.now
        damaged, started = self.failed or self.exact, self.started
        self.failed, self.started = False, True
        if -1 < gap < (0.005 if damaged else JITTER):
            return 0.0
        if not 0 < gap <= min(self.longest, timeline.spare):  # a new clock, as where streams were joined
            self.timestamp_begin -= gap
            if gap > 0 and started:
                timeline.lose(0)
            return 0.0
        if (damaged and started) or (gap > NOTICEABLE and (started or damaged)):
            timeline.lose(gap)
        timeline.spare -= gap
        return gap

    def missing(self) -> float:
        return self.timestamp_begin + self.end - self.timeline.now if self.end else 0.0


class ByteClock:
    """Bare frames have no timestamps, so lost bytes are timed at the mean bit rate so far."""

    def __init__(self, timeline: Timeline, part: Part, tick: float) -> None:
        self.tick = tick  # seconds
        self.timeline, self.part, self.failed = timeline, part, False
        self.end = 0  # of the last good frame
        self.bytes, self.seconds = 0, 0.0  # in good frames

    def gap_before(self, packet: Any, frames: list[Any]) -> float:
        if packet.pos is None:
            return 0.0
        size = len(bytes(packet).lstrip(b"\0"))  # the MP3 decoder skips zeros without a word
        self.bytes += size
        self.seconds += (packet.duration or 0) * self.tick or frames[0].samples / frames[0].sample_rate
        gap = self.duration_to(packet.pos + packet.size - size) if self.end or self.failed else 0.0
        if gap > (0.01 if self.end else NOTICEABLE):  # a captured stream starts with part of a frame
            self.timeline.lose(gap)
        self.end = packet.pos + packet.size
        return gap

    def duration_to(self, position: int) -> float:
        if position <= self.end or not self.bytes or self.part.peek(self.end, 8).startswith(TAGS):
            return 0.0
        return (position - self.end) * self.seconds / self.bytes

    def missing(self) -> float:
        return self.duration_to(self.part.size)
