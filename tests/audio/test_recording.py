import itertools
import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from media import encode, signal

from refimpl import InputError
from refimpl.audio import Recording, decoder, read, read_ahead
from refimpl.audio import recording as module
from refimpl.errors import AudioTooLongError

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
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(InputError, match=r"long\.wav: .*No space.*TMPDIR"):
        Recording(long_file)


@pytest.fixture
def held(monkeypatch):
    """Decoding stops after its first block until this is set."""
    go, decode = threading.Event(), decoder.decode

    def gated(*arguments):
        for item in decode(*arguments):
            yield item
            assert not isinstance(item, np.ndarray) or go.wait(60)

    monkeypatch.setattr(decoder, "decode", gated)
    yield go
    go.set()


def test_the_start_can_be_read_before_the_end_is_decoded(long_file, held):
    [recording] = read_ahead([long_file])
    assert np.array_equal(recording.read(0, 16000), PCM[:16000] / 32768)
    assert recording.wait(timeout=0) == recording.available < len(PCM)
    assert not recording.ended and not recording.live
    held.set()
    assert len(recording) == len(PCM) and recording.ended


def test_closing_stops_the_decoding_and_wakes_the_reader(long_file, held):
    recording = Recording(long_file, background=True)
    recording.wait(1)
    threading.Timer(0.01, recording.close).start()
    with pytest.raises(InputError, match="stopped"):
        recording.wait()


def test_errors_reach_the_reader_after_what_a_live_source_gave():
    with pytest.raises(InputError, match="no such file"):
        Recording("missing.wav", background=True).wait(1)
    recording = Recording(iter([PCM[:16000], [np.nan] * 9]))
    with pytest.raises(InputError, match=r"NaN .* at 1\.00 s"):
        recording.wait()
    assert np.array_equal(recording.read(0, 16000), PCM[:16000] / 32768)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_chunks_are_resampled_without_seams(rate):
    x = signal(3, rate)
    chunks = np.split(x, np.sort([0, 1, 2, *np.random.default_rng(0).integers(0, len(x), 200)]))
    recording = Recording(iter(chunks), rate)
    assert recording.live and len(recording) == 48000
    np.testing.assert_allclose(recording.whole()[100:-100], signal(3)[100:-100], atol=0.002)


def test_a_quiet_chunk_of_int32_keeps_its_scale():
    chunks = [np.full(100, 1 << 30, np.int32), np.full(100, 1 << 10, np.int32)]
    assert read(iter(chunks))[[0, 100]].tolist() == [0.5, 2.0**-21]


def test_an_endless_stream_stays_small_and_is_not_too_long():
    chunks = (np.full(160000, i / 1000, np.float32) for i in itertools.count())
    with Recording(chunks, max_duration=200) as recording:
        for i in range(100):
            assert recording.read(160000 * i, 160000 * i + 1) == np.float32(i / 1000)
            recording.release(160000 * i)
            assert recording.available - recording.spool.first < 3 * module.LEAD


@pytest.mark.parametrize("form", ["array", "file", "chunks"])
def test_the_limit_on_duration(form):
    def audio():
        x = PCM[:48000]
        return {"array": x, "file": encode("wav", x, 16000), "chunks": iter([x])}[form]

    assert len(Recording(audio(), max_duration=3)) == 48000
    with pytest.raises(AudioTooLongError, match=r"limit of 2\.9 seconds"):
        len(Recording(audio(), max_duration=2.9))


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize("form", ["array", "file", "chunks"])
def test_two_channels_can_be_read_apart(form, rate):
    def call(rate):  # alike, then the left alone, alike again, then the right alone
        x, turn = signal(20, rate), np.arange(20 * rate) // (5 * rate)
        return np.stack([x * (turn != 3), x * (turn != 1)], axis=1)

    x = call(rate)
    audio = {"array": x, "file": encode("wav", x, rate), "chunks": iter(np.array_split(x, 20))}[form]
    with Recording(audio, rate) as recording:
        found = np.stack([recording.read(0, 320000, channel) for channel in (0, 1)], axis=1)
        assert recording.channels == 2
    assert (found - call(16000)).std() < 0.005  # the mix is off by 0.03


@pytest.mark.parametrize("gains", [[1], [1, 1], [1, 0.9], [1, -1], [1, 0, 0, 0, 0, 0]])
def test_channels_with_the_same_sound_are_only_mixed(gains):
    with Recording(encode("wav", signal(2)[:, None] * gains, 16000)) as recording:
        assert recording.channels == 1
        assert np.array_equal(recording.read(0, 32000, channel=1), recording.whole())


def test_undivided_floats_are_held_back_until_their_gain_is_known(tmp_path, held):
    x = np.r_[PCM[:640000] // 256, PCM[:16000]].astype(np.float32)
    soundfile.write(tmp_path / "a.wav", x, 16000, "FLOAT")
    with (
        pytest.warns(UserWarning, match="16-bit"),
        Recording(tmp_path / "a.wav", background=True) as recording,
    ):
        threading.Timer(0.1, held.set).start()
        assert np.array_equal(recording.read(0, 100), x[:100] / 32768)
