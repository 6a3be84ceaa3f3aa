import re
import warnings
from functools import cache

import numpy as np
import pytest
from media import beep_time, encode, signal

from refimpl import InputError
from refimpl.audio import read, timeline

KINDS = ["mp3", "aac", "ac3", "flac", "opus", "m4a", "mkv", "ts", "avi"]
STATED = ["wav", "rf64", "w64", "aiff", "caf", "au", "mp3", "flac", "mkv", "webm", "avi", "flv", "wma", "wv"]


@cache
def sound(kind):
    steady = {"aac_coder": "twoloop"} if kind == "aac" else None  # a hole is timed by a constant bit rate
    return encode(kind, signal(12, 48000), 48000, quality=steady)


def damaged(data):
    """The samples, and the first place that the one warning names."""
    with pytest.warns(UserWarning, match="damaged or missing") as caught:
        samples = read(bytes(data))
    assert len(caught) == 1
    return samples, float(re.search(r"\d+\.\d", str(caught[0].message))[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("filler", [bytes, np.random.default_rng(0).bytes], ids=["zeros", "noise"])
def test_times_after_a_hole_stay_right(kind, filler):
    data = bytearray(sound(kind))
    start, size = len(data) // 2, len(data) // 10
    data[start : start + size] = filler(size)
    samples, place = damaged(data)
    assert place == pytest.approx(6, abs=1.1)
    assert [beep_time(samples, s) for s in (1, 11)] == pytest.approx([1.5, 11.5], abs=0.06)


@pytest.mark.parametrize("kind", ["mp3", "flac", "opus", "mkv"])
def test_times_after_a_damaged_start_stay_right(kind):
    data = bytearray(sound(kind))
    data[len(data) // 40 : len(data) // 5] = bytes(len(data) // 5 - len(data) // 40)
    samples, place = damaged(data)
    assert place < 0.5
    assert beep_time(samples, 11) == pytest.approx(11.5, abs=0.15)


@pytest.mark.parametrize("kind", [*STATED, "opus", "faststart"])
def test_a_truncated_file_gives_its_start(kind):
    if kind == "faststart":
        data = encode("mp4", signal(12), 16000, options={"movflags": "frag_keyframe+empty_moov"})
    else:
        data = sound(kind)
    samples, place = damaged(data[: len(data) * 55 // 100])
    assert place == pytest.approx(len(samples) / 16000, abs=0.1)
    assert 5.5 < place < 7.2
    assert beep_time(samples, 4) == pytest.approx(4.5, abs=0.07)


@pytest.mark.parametrize("kind", ["flv", "wma", "avi", "mkv"])
def test_a_truncated_video_is_reported(kind):
    data = encode(kind, signal(12, 44100), 44100, video=12)
    with pytest.warns(UserWarning, match=r"missing from [56]\.\d to 1[12]\.\d s"):
        read(data[: len(data) // 2])


def test_an_unreadable_file_among_joined_ones():
    samples, place = damaged(sound("m4a")[:20000] + sound("m4a"))
    assert place == 0
    assert len(samples) / 16000 == pytest.approx(12, abs=0.05)


def test_endless_headers_are_given_up_on():
    samples, place = damaged(sound("wav") + encode("wav", np.zeros(1), 16000) * 20000)
    assert place == 12 and len(samples) < 12 * 16000 + 1000


def test_silence_for_wild_timestamps_is_bounded(monkeypatch):
    monkeypatch.setattr(timeline, "MOST_SILENCE", 100.0)
    jump = encode("ts", signal(2), 16000) + encode("ts", signal(2), 16000, delay=40000)
    samples, _ = damaged(jump)
    assert len(samples) / 16000 == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize("kind", ["wav", *KINDS])
def test_scrambled_bytes_give_samples_or_one_line(kind):
    rng = np.random.default_rng(0)
    for reach in [60, 300, 2000, 20000] * 3:
        data = np.frombuffer(sound(kind), np.uint8).copy()
        data[rng.integers(0, reach, 6)] = rng.integers(0, 256, 6)
        with warnings.catch_warnings(action="ignore"):
            try:
                samples = read(data.tobytes())
            except InputError as error:
                assert "\n" not in str(error)
            else:
                assert np.isfinite(samples).all()
