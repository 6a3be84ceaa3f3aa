"""One file's audio frames in order, with silence where some are lost, so that later times stay right.

Wherever the packets fall out of step or end, the bytes that gave no audio are examined. If another file
starts in them, as after `cat`, this one ends there. More than tags and an index is reported as lost.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import av

from . import container as ffmpeg
from .container import BARE, PIPED_SIZE, NoAudioError
from .samples import RATES, too_long
from .source import Part
from .timeline import NOTICEABLE, TAGS, ByteClock, StampClock, Timeline

MOST_TAGS = 1 << 16  # bytes
INDEXED = ("mov", "matroska", "avi", "asf")


class Track:
    """The audio track that a player would choose."""

    def __init__(self, part: Part, container: Any, timeline: Timeline) -> None:
        self.part, self.container, self.timeline, self.began = part, container, timeline, timeline.now
        self.kind = kind = ffmpeg.kind_of(container)
        tracks = [stream for stream in container.streams.audio if stream.codec_context]
        if not tracks:
            raise NoAudioError("its audio codec is unknown" if container.streams.audio else "it has no audio")
        self.stream = next((t for t in tracks if t.disposition & av.stream.Disposition.default), tracks[0])
        if kind == "flac":  # or a damaged frame is played as noise
            self.stream.codec_context.options = {"err_detect": "crccheck+explode"}
        # Other streams show how far a file goes. An MP4 states each one's length, so they can stay unread.
        self.skipped = [stream for stream in container.streams if kind == "mov" and stream is not self.stream]
        for stream in self.skipped:
            stream.discard = av.stream.Discard.all
        self.clock = (ByteClock if kind in BARE and part.size else StampClock)(timeline, part, container)
        self.stated = ffmpeg.stated_end(part, container, self.stream) if part.size else 0.0
        self.start = self.end = 0  # the bytes of the last good packet, and of others in the same page
        self.others_end, self.others_time, self.packets = 0, 0.0, 0
        self.next_file: int | None = None

    def frames(self, name: str, limit: float) -> Iterator[av.AudioFrame | float]:
        """A number stands for so many seconds of silence."""
        timeline, clock, stream, index = self.timeline, self.clock, self.stream, self.stream.index
        flush, mark, counted = av.Packet(), (self.began, 0), not self.part.size
        flush.time_base, estimate = stream.time_base, (self.container.duration or 0) / av.time_base
        for packet in chain(ffmpeg.packets(self.container), [flush]):
            if timeline.now > mark[0] + 600:  # silence compresses so well that a small file may last weeks
                estimate = (timeline.now - mark[0]) * self.part.size / max(self.end - mark[1], 1)
                mark = timeline.now, self.end
            if estimate > limit - self.began and not counted:
                left, counted = limit - self.began + 1, True
                if min(self.stated, estimate) > left or ffmpeg.lasts_over(self.part, index, left):
                    raise too_long(name, limit)
            self.packets += 1
            if packet.stream_index != index and packet is not flush:
                self.pass_over(packet)
            elif (frames := ffmpeg.frames_in(packet, stream)) is None:
                clock.failures += 1
            elif self.is_in_next_file(packet, frames):
                break
            elif frames:
                if silence := clock.gap_before(packet, frames):
                    timeline.now += silence
                    yield silence
                for frame in frames:
                    if (rate := frame.sample_rate) not in RATES:
                        raise NoAudioError(f"{rate} Hz is outside {RATES[0]} to {RATES[-1]} Hz")
                    timeline.now += frame.samples / rate
                    yield frame
        if clock.failures and timeline.now == self.began:
            raise NoAudioError("not audio, or none of it can be decoded")
        self.examine_the_rest()

    def pass_over(self, packet: Any) -> None:
        self.others_end = max(self.others_end, (packet.pos or 0) + packet.size)
        time = ((packet.pts or 0) + (packet.duration or 0)) * float(packet.time_base)
        self.others_time = max(self.others_time, time)

    def is_in_next_file(self, packet: Any, frames: list[Any]) -> bool:
        """Whether the packet belongs to a file joined after this one. If not, it is noted as the latest."""
        if not frames and self.kind in BARE:  # a tag
            return False
        if (position := packet.pos) is None or position == self.start:
            self.end += packet.size
            return False
        past_end = 0 < self.stated < self.timeline.now - self.clock.origin + 0.001
        if self.end and (past_end or not frames or not self.clock.in_step(packet, frames)):
            if self.kind != "mpegts":  # which may carry tags of its own
                self.next_file = self.header_before(position)
            elif position - max(self.end, self.others_end) > MOST_TAGS:
                self.timeline.lose(0)
        elif self.end and self.kind == "ogg":  # its timestamps run on into the next file
            self.next_file = ffmpeg.find_header(self.part, max(self.end, self.others_end), position)
        if self.next_file is None:
            self.start, self.end = position, position + packet.size
        return self.next_file is not None

    def header_before(self, stop: int) -> int | None:
        # A compressed packet may include whatever follows it. Bare samples may look like anything.
        start = self.end if self.stream.codec_context.name.startswith("pcm") else self.start + 1
        return ffmpeg.find_header(self.part, start, min(stop, self.part.size))

    def examine_the_rest(self) -> None:
        part, timeline, clock = self.part, self.timeline, self.clock
        stop = self.next_file or self.header_before(part.size) or part.size
        start = max(self.start + 1 if self.kind == "flac" else self.end, self.others_end)
        alone = len(self.container.streams.audio) == 1
        self.next_file = stop = (alone and ffmpeg.find_frames(part, start, stop)) or stop

        missing = self.stated - max(timeline.now - clock.origin, self.others_time)
        undecodable = clock.failures > 2 and self.kind not in BARE
        points_past_end = not self.stated and part.size + 1024 < part.furthest < PIPED_SIZE  # by its header
        if missing > NOTICEABLE * (2 if self.others_time else 1):
            timeline.lose(missing)
        elif stop - start > self.most_trailing(start) or (
            stop == part.size and (undecodable or points_past_end)
        ):
            timeline.lose(0)

    def most_trailing(self, start: int) -> float:
        """How many bytes a sound file may have after its last packet."""
        tagged = self.part.peek(start, 8).startswith(TAGS)
        if self.skipped or (tagged and self.kind in BARE):  # pictures may be of any size
            return math.inf
        if tagged or self.others_time or self.kind not in (*BARE, "ogg"):
            return MOST_TAGS + 32 * self.packets * (self.kind in INDEXED)
        byte_rate = start / max(self.timeline.now - self.began, 1)
        return 600 + NOTICEABLE * byte_rate  # the 600 are for the headers of an Ogg's last pages
