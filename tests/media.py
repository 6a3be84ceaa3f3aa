"""Media files made on the spot, and a signal whose timing can be measured after any codec."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile

CONTAINERS = {  # FFmpeg's muxer and encoder
    "mp3": ("mp3", "libmp3lame"),
    "aac": ("adts", "aac"),
    "m4a": ("ipod", "aac"),
    "alac": ("ipod", "alac"),
    "opus": ("ogg", "libopus"),
    "webm": ("webm", "libopus"),
    "mkv": ("matroska", "aac"),
    "mp4": ("mp4", "aac"),
    "avi": ("avi", "libmp3lame"),
    "ts": ("mpegts", "aac"),
    "mpg": ("mpeg", "mp2"),
    "flv": ("flv", "aac"),
    "wma": ("asf", "wmav2"),
    "ac3": ("ac3", "ac3"),
    "eac3": ("eac3", "eac3"),
    "mp2": ("mp2", "mp2"),
    "mka": ("matroska", "flac"),
    "oga": ("ogg", "flac"),
    "mov": ("mov", "pcm_s16le"),
    "wv": ("wv", "wavpack"),
    "tta": ("tta", "tta"),
    "au": ("au", "pcm_s16be"),
}
SOUNDFILE = {"wav": "PCM_16", "flac": "PCM_16", "ogg": "VORBIS", "aiff": "PCM_16", "caf": "PCM_24"}
SOUNDFILE |= {"rf64": "PCM_16", "w64": "PCM_16"}


def signal(seconds, rate=16000):
    """A quiet hum with a beep in the middle of each second, whose pitch tells which second."""
    t = np.arange(round(seconds * rate)) / rate
    beep = np.sin(2 * np.pi * (500 + 100 * np.floor(t)) * t) * np.exp(-(((t % 1 - 0.5) / 0.03) ** 2))
    return (0.5 * beep + 0.05 * np.sin(2 * np.pi * 150 * t)).astype(np.float32)


def beep_time(samples, second):
    """When that second's beep is heard in 16 kHz samples, or None."""
    t = np.arange(len(samples)) / 16000
    turned = np.cumsum(samples * np.exp(2j * np.pi * (500 + 100 * second) * t))
    level = np.abs(turned[960:] - turned[:-960]) / 960
    return (level.argmax() + 480) / 16000 if level.max() > 0.03 else None


def encode(kind, samples, rate, *, video=0, delay=0, tracks=1, options=None, quality=None):
    """The bytes of a file of [n] or [n, channels] samples, after `delay` s of `video` s of pictures."""
    file = io.BytesIO()
    if kind in SOUNDFILE:
        with soundfile.SoundFile(file, "w", rate, samples[:1].size or 1, SOUNDFILE[kind], format=kind) as out:
            for start in range(0, len(samples), 50000):  # libvorbis overflows its stack on more
                out.write(samples[start : start + 50000])
        return file.getvalue()
    muxer, codec = CONTAINERS[kind]
    planes = np.ascontiguousarray(np.atleast_2d(samples.T), np.float32)
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(planes)]
    if codec == "libmp3lame" and len(planes) == 2:  # or PyAV 19.2's LAME fails to flush at 44.1 kHz
        quality = {"reservoir": "0"}
    with av.open(file, "w", muxer, options=options) as out:
        if video:
            pictures = out.add_stream(
                {"ts": "mpeg2video", "mpg": "mpeg2video", "flv": "flv"}.get(kind, "mpeg4"), 25
            )
            pictures.codec_context.width = pictures.codec_context.height = 32
        streams = [out.add_stream(codec, rate, layout=layout, options=quality) for _ in range(tracks)]
        for stream in streams:
            stream.codec_context.bit_rate = 64000 * len(planes)
        packets = []
        for i in range(25 * video):
            picture = av.VideoFrame.from_ndarray(np.full((32, 32, 3), i % 256, np.uint8))
            picture.pts = i
            packets += pictures.encode(picture)
        for i, stream in enumerate(streams):  # only the first track has sound
            frame = av.AudioFrame.from_ndarray(planes * (i == 0), "fltp", layout)
            frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), delay * rate
            packets += [*stream.encode(frame), *stream.encode()]
        packets += pictures.encode() if video else []
        out.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()
