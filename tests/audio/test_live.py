"""Pipes that stay open, and audio that is too long."""

import io
import os
import subprocess
import sys
import threading

import av
import numpy as np
import pytest
from media import beep_time, encode, signal

from refimpl.audio import Recording
from refimpl.audio.spool import Spool
from refimpl.errors import AudioTooLongError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("kind", ["raw", "wav", "mp3", "aac", "opus", "webm", "ts", "flv"])
def test_a_pipe_gives_its_samples_while_it_is_open(kind):
    raw = (signal(4) * 32767).astype("<i2").tobytes()
    data = raw if kind == "raw" else encode(kind, signal(4, 48000), 48000)
    reading, writing = os.pipe()
    with open(reading, "rb") as source, Recording(source, live=True, raw=kind == "raw") as recording:
        with open(writing, "wb", buffering=0) as sink:
            threading.Thread(target=sink.write, args=[data], daemon=True).start()
            assert recording.wait(60000, timeout=20) >= 60000  # all but a quarter of a second
            assert recording.live and not recording.ended
        assert len(recording) / 16000 == pytest.approx(4, abs=0.07)
        assert beep_time(recording.whole(), 3) == pytest.approx(3.5, abs=0.05)


def test_a_live_wav_outlasts_its_header():
    reading, writing = os.pipe()
    os.write(writing, encode("wav", np.zeros(100), 16000) + bytes(31800))
    os.close(writing)
    with open(reading, "rb") as source:
        assert len(Recording(source, live=True)) == 16000


def test_a_program_can_exit_while_it_waits_for_standard_input():
    code = "import sys, refimpl.audio as a; a.Recording(sys.stdin, live=True, raw=True).wait(16000)"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as process:
        process.stdin.write(bytes(64000))
        assert process.wait(60) == 0


@pytest.fixture(scope="module")
def silent_flac():
    """Three hours in 4 kB. A header that was written to a pipe states no length."""
    file = io.BytesIO()
    with av.open(file, "w", "flac") as out:
        stream = out.add_stream("flac", 1000, layout="mono", options={"frame_size": "65535"})
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 3 * 3600 * 1000), np.int16), "s16", "mono")
        frame.sample_rate = 1000
        out.mux([*stream.encode(frame), *stream.encode()])
    stated = file.getvalue()
    return {
        "stated": stated,
        "unstated": stated[:22] + bytes(4) + stated[26:],
        "understated": stated[:22] + bytes([0, 0, 0, 9]) + stated[26:],
    }


@pytest.mark.parametrize("header", ["stated", "unstated", "understated"])
def test_audio_past_the_limit_is_refused_before_it_is_decoded(silent_flac, header, monkeypatch):
    counts, append = [], Spool.append
    monkeypatch.setattr(Spool, "append", lambda self, x: counts.append(x.shape[1]) or append(self, x))
    with pytest.raises(AudioTooLongError, match="limit of 2 hours"):
        Recording(silent_flac[header], max_duration=7200)
    assert sum(counts) <= (0 if header == "stated" else 1400 * 16000)


def test_the_length_in_a_piped_wavs_header_is_not_held_against_it():
    data = encode("wav", signal(2), 16000)
    assert (
        len(Recording(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:], max_duration=3)) == 32000
    )
