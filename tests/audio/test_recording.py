import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from media import encode

from refimpl import InputError
from refimpl.audio import Recording

PCM = np.random.default_rng(0).integers(-32768, 32768, 16000 * 600).astype(np.int16)


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.wav"
    soundfile.write(path, PCM, 16000)
    return path


@pytest.mark.parametrize("audio", [PCM[:100], encode("wav", PCM[:100], 16000)], ids=["array", "file"])
def test_outside_is_zero(audio):
    padded = np.pad(PCM[:100] / 32768, 50)
    with Recording(audio) as recording:
        assert len(recording) == 100
        for start, stop in [(-50, 150), (-50, -10), (10, 20), (90, 110), (120, 150), (30, 30)]:
            assert np.array_equal(recording.read(start, stop), padded[start + 50 : stop + 50])


def test_a_long_file_is_not_held_in_memory_and_threads_can_share_it(long_file):
    Recording(encode("wav", PCM[:100], 16000))  # the imports
    tracemalloc.start()
    with Recording(long_file) as recording, ThreadPoolExecutor(4) as pool:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        starts = range(0, len(PCM) - 9000, 47001)
        for start, piece in zip(starts, pool.map(lambda s: recording.read(s, s + 9000), starts)):
            assert np.array_equal(piece, PCM[start : start + 9000] / 32768)
    assert (recording.name, len(recording)) == (str(long_file), len(PCM))
    assert peak < 4 * len(PCM) / 4


def test_no_room_for_the_samples(long_file, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(InputError, match=r"long\.wav: .*No space.*TMPDIR"):
        Recording(long_file)


def test_a_stopped_reading_ends(long_file):
    stop = threading.Event()
    stop.set()
    with pytest.raises(InputError, match="stopped"):
        Recording(long_file, stop=stop)
