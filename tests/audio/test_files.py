import io
import itertools
import os
import socket
import threading
from functools import cache
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
from media import CONTAINERS, SOUNDFILE, beep_time, encode, signal

from refimpl import InputError
from refimpl.audio import Recording, read

pytestmark = pytest.mark.filterwarnings("error")  # a sound file gives no warning
KINDS = [*SOUNDFILE, *CONTAINERS]
PCM = np.random.default_rng(0).integers(-32768, 32768, 70001).astype(np.int16)


def id3(payload):
    frame = b"APIC" + len(payload).to_bytes(4) + b"\0\0" + payload
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


@pytest.mark.parametrize("kind", ["wav", "flac", "aiff"])
def test_16_khz_mono_is_exact(kind):
    assert np.array_equal(read(encode(kind, PCM, 16000)), PCM / 32768)


@pytest.mark.parametrize("kind", KINDS)
def test_any_container_under_a_wrong_suffix(kind, tmp_path):
    path = tmp_path / "été 10%: 語.png"
    path.write_bytes(encode(kind, np.stack([signal(3, 48000)] * 2, axis=1), 48000))
    samples = read(path)
    assert len(samples) / 16000 == pytest.approx(3, abs=0.07)
    assert beep_time(samples, 2) == pytest.approx(2.5, abs=0.05)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "IMA_ADPCM"])
@pytest.mark.parametrize("rate", [8000, 44100])
def test_sample_types_and_rates(subtype, rate, tmp_path):
    soundfile.write(tmp_path / "a.wav", signal(2, rate), rate, subtype)
    error = read(tmp_path / "a.wav")[:32000] - signal(2)
    assert error.std() < 0.01


@pytest.mark.parametrize(
    ("kind", "channels"), [("wav", 16), ("flac", 8), ("m4a", 6), ("m4a", 8), ("ogg", 10)]
)
def test_sound_in_one_of_many_channels(kind, channels):
    x = np.zeros((32000, channels), np.float32)
    x[:, 2] = signal(2)
    assert beep_time(read(encode(kind, x, 16000)) * channels, 1) == pytest.approx(1.5, abs=0.01)


@pytest.mark.parametrize("kind", ["wav", "mp3", "m4a"])
def test_channels_that_cancel(kind):
    x = signal(6, 44100)
    assert read(encode(kind, np.stack([x, -x], axis=1), 44100)).std() == pytest.approx(x.std(), rel=0.1)


@pytest.mark.parametrize("kind", ["mp4", "mkv", "ts"])
def test_video_whose_sound_starts_late_and_ends_early(kind):
    samples = read(encode(kind, signal(3), 16000, video=7, delay=2))
    assert beep_time(samples, 1) == pytest.approx(3.5, abs=0.07)


@pytest.mark.parametrize("kind", ["opus", "webm"])
def test_a_piece_cut_from_a_longer_stream_starts_at_zero(kind):
    assert beep_time(read(encode(kind, signal(3), 16000, delay=30)), 1) == pytest.approx(1.5, abs=0.02)


def test_of_several_tracks_one_is_read_and_named():
    with pytest.warns(UserWarning, match="2 audio tracks, number 1"):
        assert beep_time(read(encode("mkv", signal(2), 16000, tracks=2)), 1)


@pytest.mark.parametrize("kind", KINDS)
def test_joined_files_that_differ_in_rate_and_channels(kind):
    second = np.stack([signal(4, 48000)[96000:]] * 2, axis=1)
    rate = 24000 if kind in ("opus", "webm") else 32000
    samples = read(encode(kind, signal(2, rate), rate) + encode(kind, second, 48000))
    assert [beep_time(samples, s) for s in range(4)] == pytest.approx(np.arange(4) + 0.5, abs=0.12)


@cache
def half(kind, which):
    return encode(kind, signal(4, 48000).reshape(2, -1)[which], 48000)


@pytest.mark.parametrize("first", [kind for kind in KINDS if kind not in ("mp4", "mp2", "eac3", "au", "mpg")])
def test_joined_files_of_different_kinds(first):
    for second in ["wav", "mp3", "flac", "opus", "m4a", "webm", "aac", "ts"]:  # the last two have no header
        samples = read(half(first, 0) + half(second, 1))
        assert [beep_time(samples, s) for s in (1, 2)] == pytest.approx([1.5, 2.5], abs=0.15), second
        assert len(samples) / 16000 == pytest.approx(4, abs=0.2), second


@pytest.mark.parametrize("kind", ["mp4", "mkv", "avi", "ts", "flv", "wma"])
def test_joined_videos(kind):
    assert len(read(encode(kind, signal(3), 16000, video=3) * 2)) / 16000 == pytest.approx(6, abs=0.3)


@pytest.mark.parametrize("kind", ["ogg", "opus", "mp3", "flac"])
def test_joined_files_give_the_samples_that_they_give_apart(kind):
    assert np.array_equal(
        read(half(kind, 0) + half(kind, 1)), np.r_[read(half(kind, 0)), read(half(kind, 1))]
    )


def test_joined_wavs_that_were_written_to_a_pipe():
    def piped(data):
        return data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]

    samples = read(piped(encode("wav", PCM, 16000)) + piped(half("wav", 1)))
    assert np.array_equal(samples, np.r_[PCM / 32768, read(half("wav", 1))])


@pytest.mark.parametrize("first", ["flac", "opus", "mp3", "caf", "flv", "wma", "ts", "m4a", "mkv"])
def test_what_follows_a_file_and_cannot_be_read_is_reported(first):
    for rest in (half("m4a", 1)[:3000], b"An unknown format. " * 5000):
        with pytest.warns(UserWarning, match=r"missing (at|from) (1\.9|2\.[01])"):
            read(half(first, 0) + rest)


def test_what_a_file_holds_is_not_taken_for_a_joined_file():
    inner = np.frombuffer(half("flac", 0)[:20000], np.int16)
    assert len(read(encode("wav", inner, 16000))) == len(inner)
    assert np.array_equal(read(encode("wav", PCM, 16000) + id3(bytes(range(256)) * 20)), PCM / 32768)
    stale = bytearray(encode("wav", np.r_[np.int16(-1025), PCM], 16000))  # an MP3 frame starts so
    stale[4:8], stale[40:44] = (36).to_bytes(4, "little"), bytes(4)
    assert np.array_equal(read(stale)[1:], PCM / 32768)


def test_tags_that_are_not_utf_8():
    data = encode("wav", PCM, 16000)
    body = data[8:36] + b"LIST\x12\0\0\0INFOINAM\6\0\0\0caf\xe9s\0" + data[36:]
    assert np.array_equal(read(b"RIFF" + len(body).to_bytes(4, "little") + body), PCM / 32768)


def test_tags_and_pictures_between_joined_mp3s_take_no_time():
    one = encode("mp3", signal(2), 16000)
    picture = id3(np.random.default_rng(0).bytes(1_100_000))
    ape = b"APETAGEX" + bytes(range(200)) * 50
    samples = read(picture + one + b"TAG" + b" " * 125 + picture + one + ape)
    assert len(samples) / 16000 == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("size", [0, 1000, 0xFFFFFFFF], ids=["unset", "stale", "piped"])
def test_wav_with_a_wrong_length(size):
    data = bytearray(encode("wav", PCM, 16000))
    data[4:8], data[40:44] = min(size + 36, 0xFFFFFFFF).to_bytes(4, "little"), size.to_bytes(4, "little")
    assert np.array_equal(read(data), PCM / 32768)


def test_wav_with_a_tag_after_it():
    assert np.array_equal(read(encode("wav", PCM, 16000) + id3(b"x" * 5000)), PCM / 32768)


@pytest.mark.parametrize("kind", ["wav", "ogg", "aiff"])
def test_zero_samples(kind):
    assert read(encode(kind, np.zeros(0), 44100)).shape == (0,)


def test_float_files(tmp_path):
    soundfile.write(tmp_path / "a.wav", PCM.astype(np.float32), 16000, "FLOAT")
    with pytest.warns(UserWarning, match="16-bit"):
        assert np.array_equal(read(tmp_path / "a.wav"), PCM / 32768)
    soundfile.write(tmp_path / "a.wav", np.r_[signal(5), np.nan], 16000, "FLOAT")
    with pytest.raises(InputError, match=r"a\.wav: NaN .* at 5\.00 s"):
        read(tmp_path / "a.wav")


def test_file_objects_are_read_from_where_they_stand_and_left_open():
    file = io.BytesIO(b"preamble" + encode("flac", PCM, 16000))
    file.seek(8)
    assert np.array_equal(read(file), PCM / 32768)
    assert not file.closed
    just_written = io.BytesIO()
    soundfile.write(just_written, PCM, 16000, format="wav")
    assert np.array_equal(read(just_written), PCM / 32768)


def test_a_pipe_with_its_index_at_the_end(tmp_path):
    data, pipe = encode("m4a", signal(12), 16000), tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    assert np.array_equal(read(pipe), read(data))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"Minutes of the meeting\n" * 50, "not an audio"),
        (np.random.default_rng(1).bytes(100_000), "not an audio"),
        (b"1\n00:00:00,000 --> 00:00:01,000\nHello\n\n", "no audio"),
        (encode("m4a", signal(2), 16000)[:5000], "header is damaged or missing"),
    ],
    ids=["missing", "empty", "text", "noise", "subtitles", "no index"],
)
def test_what_is_not_audio_gets_one_line(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "a.mp3").write_bytes(content)
    with pytest.raises(InputError, match=rf"^{tmp_path}/a\.mp3: [^\n]*{cause}[^\n]*$"):
        read(tmp_path / "a.mp3")


def test_folders_devices_and_text_files(tmp_path):
    for audio, cause in [(tmp_path, "directory"), (os.devnull, "device"), (io.StringIO("a"), "binary")]:
        with pytest.raises(InputError, match=cause):
            read(audio)


PLAYLISTS = [
    "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n",
    "#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\n{}\n",
    "ffconcat version 1.0\nfile {}\n",
]


def test_nothing_but_the_named_local_file_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(encode("ts", signal(2), 16000))
    (tmp_path / "list.m3u8").write_text(PLAYLISTS[2].format("other.ts"))
    with av.open("list.m3u8") as unguarded:
        assert next(unguarded.decode(audio=0))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        for target in (url, "file:other.ts", "concat:other.ts|other.ts"):
            with pytest.raises(InputError, match="no such file"):
                read(target)
        for playlist, target in itertools.product(PLAYLISTS, [url, "other.ts", tmp_path / "other.ts"]):
            (tmp_path / "list.m3u8").write_bytes(data := playlist.format(target).encode())
            with open("list.m3u8", "rb") as named:
                for audio in ("list.m3u8", data, named):
                    with pytest.raises(InputError):
                        read(audio)
            with pytest.raises(InputError):
                len(Recording(SimpleNamespace(read=io.BytesIO(data).read), live=True))
            assert np.array_equal(read(half("m4a", 0) + data), read(half("m4a", 0)))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_real_files_that_other_readers_cut_short(speech):
    seconds = {"two_joined.mp3": 22, "two_chained.ogg": 22, "vbr_without_header.mp3": 14}
    seconds |= dict.fromkeys(["length_unknown.flac", "voice_memo.m4a", "browser.webm"], 11)
    found = {name: len(read(speech / "cases" / name)) / 16000 for name in seconds}
    assert found == pytest.approx(seconds, abs=0.05)
