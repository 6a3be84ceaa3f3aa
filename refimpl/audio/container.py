"""What FFmpeg can tell about some bytes: their packets, their stated length, and where a file starts."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import av

from .source import Part, Pipe

BARE = ("mp3", "aac", "ac3", "eac3", "dts", "loas")  # frames end to end, with no timestamps
PIPED_SIZE = 0x7FFF0000  # about the least that a program puts in a WAV header when it writes to a pipe
HEADER = re.compile(  # how a file starts
    rb"(?s)ID3[\x02-\x04]\0[\0\x10\x80][\0-\x7f]{4}[\0A-Z]|R(?:IFF|F64)....(?:WAVE|AVI )|riff\.\x91\xcf"
    rb"|FORM....AIF|caff\0\x01|fLaC.\0\0|OggS\0\x02|FLV\x01.\0\0|0&\xb2u\x8ef|\x1aE\xdf\xa3.{1,8}B\x86"
    rb"|\0\0\0.ftyp|\.snd\0\0\0|TTA1.\0.\0|wvpk.{12}\0{4}"
)
# For tags that are not UTF-8. PyAV 19 allows them, and has no such option.
LENIENT: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}


class NoAudioError(Exception):
    """A part of a file gives no audio at all."""


def open_container(part: Part, kind: str | None = None, **options: str) -> Any:
    # A playlist names other files and URLs. With no protocol allowed, FFmpeg can open none of them.
    options["protocol_whitelist"] = "none"
    head, live = part.peek(0, 12), isinstance(part, Pipe)
    if live:
        options["analyzeduration"] = "100000"
    elif kind == "aac" or re.match(rb"\xff[\xf0\xf1\xf8\xf9]", head):
        options["fflags"] = "+noparse"  # AAC's parser leaves skipped bytes out of its positions
    elif head[8:] == b"AVI " and part.peek(max(part.size - 16, 0), 2).isdigit():
        options["fflags"] = "+sortdts"  # its index is whole; only reading by it keeps time across damage
    if head[:4] == b"RIFF" and head[8:] == b"WAVE":
        # Large packets, and one look for DTS disguised as PCM: thirty take longer than the decoding.
        options |= {"max_size": "0" if live else "65536", "max_probe_packets": "1"}
        # A recorder that crashed, or passed 4 GB, leaves a header that covers only the start.
        rest = part.cut(8 + int.from_bytes(head[4:8], "little"))
        more = rest.size > 1024 and not re.search(rb"(?i)ID3|LIST|APET", rest.peek(0, 8))
        if live or (more and not HEADER.search(rest.peek(0, 256)) and not first_frames(rest)):
            options["ignore_length"] = "1"
    try:
        return av.open(part, "r", kind, container_options=options, **LENIENT)
    except av.FFmpegError as error:
        raise NoAudioError("not an audio or video file, or its header is damaged or missing") from error


def kind_of(container: Any) -> str:
    return container.format.name.partition(",")[0]


def packets(container: Any, *streams: Any) -> Iterator[Any]:
    """The packets of those streams, or of all. Demuxing resumes after an error, as most formats allow."""
    failures = 0
    while failures < 100:
        try:
            for packet in container.demux(*streams):
                if packet.size:  # an empty one would end the decoding
                    failures = 0
                    yield packet
            return
        except av.FFmpegError:
            failures += 1


def frames_in(packet: Any, stream: Any) -> list[av.AudioFrame] | None:
    """None if the packet cannot be decoded."""
    try:
        return stream.decode(packet)
    except av.FFmpegError:
        return None


def stated_end(part: Part, container: Any, stream: Any) -> float:
    """When the header says that the file ends, or 0.

    FFmpeg corrects a duration by the file's size, or guesses one from it, so it is asked with no size.
    WAV and MP3 do not open without one. They get a size so wrong that a guessed duration can be recognised.
    """
    if (kind := kind_of(container)) == "mov":
        return float(((stream.start_time or 0) + (stream.duration or 0)) * stream.time_base)
    size = {"wav": max(part.size, PIPED_SIZE), "mp3": 1000}.get(kind, -1)
    disguised = Part(part.file, part.start, part.size, size)
    with suppress(NoAudioError), open_container(disguised, kind, probesize="32") as header:
        seconds = (header.duration or 0) / av.time_base
        fills_it = seconds * (stream.codec_context.bit_rate or 0) / 8 > 0.99 * size
        return 0.0 if (kind == "wav" and fills_it) or (kind == "mp3" and seconds <= 1) else seconds
    return 0.0


def lasts_over(part: Part, index: int, seconds: float) -> bool:
    """Adds up the packets of one stream, without decoding them."""
    with open_container(part.cut(0)) as container:
        left = seconds / (stream := container.streams[index]).time_base
        return any((left := left - (packet.duration or 0)) < 0 for packet in packets(container, stream))


def after_tags(part: Part) -> Part:
    """FFmpeg skips ID3 tags itself, but then misjudges the format after a large one, and any offsets."""
    while part.size and (head := part.peek(0, 32)).startswith(b"ID3") and HEADER.match(head):
        part = part.cut(10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(head[6:10])))
    return part


def find_header(part: Part, start: int, stop: int, header: re.Pattern[bytes] = HEADER) -> int | None:
    for at in range(start, stop, 1 << 20):
        size = min(stop - at, 1 << 20)
        if (match := header.search(part.peek(at, size + 32))) and match.start() < size:
            return at + match.start()
    return None


def find_frames(part: Part, start: int, stop: int) -> int | None:
    """Where a stream with no header starts. It decodes from any point, so its end tells us its format."""
    tail = stop - start > 2048 and first_frames(part.cut(max((start + stop) // 2, stop - (1 << 15)), stop))
    if not tail or tail[0] not in (*BARE, "mpegts", "mpeg"):
        return None
    # A false start among other bytes can make FFmpeg skip 8 kB of true frames, so it gets several tries.
    found = start + (first_frames(part.cut(start, stop), tail[0]) or ("", 0))[1]
    tries = (
        (at, first_frames(part.cut(at, stop), tail[0])) for at in range(max(found - 8192, start), found, 256)
    )
    return min([found, *(at + first[1] for at, first in tries if first)])


def first_frames(part: Part, kind: str | None = None) -> tuple[str, int] | None:
    """The format, and the position of the first eight packets in a row that decode."""
    with suppress(NoAudioError), open_container(part, kind) as container:
        run: list[int] = []
        for stream in [stream for stream in container.streams.audio if stream.codec_context][:1]:
            for packet in islice(packets(container, stream), 1000):
                run = [*run, packet.pos] if frames_in(packet, stream) else []
                if len(run) == 8:
                    return kind_of(container), run[0] or 0
    return None
