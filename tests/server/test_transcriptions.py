"""The audio endpoints, through the real client. It forgives missing fields, so the JSON itself is read."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from media import encode

from refimpl.audio import read

SEGMENT = {"id": int, "seek": int, "start": float, "end": float, "text": str, "tokens": list}
SEGMENT |= dict.fromkeys(["temperature", "avg_logprob", "compression_ratio", "no_speech_prob"], float)
MULTIPART = {"Content-Type": "multipart/form-data; boundary=edge"}


def multipart(file, **fields):
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts += [b'name="model"\r\n\r\nwhisper-1', b'name="file"; filename="a"\r\n\r\n' + file]
    return b"".join(b"--edge\r\nContent-Disposition: form-data; %s\r\n" % p for p in parts) + b"--edge--\r\n"


@pytest.fixture
def post(whisper):
    return partial(whisper.client.audio.transcriptions.with_raw_response.create, model="whisper-1")


def test_json_and_text_are_the_models_own(post, clip, whisper_tiny):
    own = whisper_tiny.transcribe(clip("garden"))
    assert "apples and potatoes" in own.text
    usage = {"type": "duration", "seconds": math.ceil(own.duration)}
    assert json.loads(post(file=clip("garden")).text) == {
        "text": own.text.strip(),
        "usage": usage,
        "warnings": [],
    }
    assert post(file=clip("garden"), response_format="text", model="tiny").parse() == own.text.strip() + "\n"


def test_verbose_json_and_subtitles(post, clip, whisper_tiny):
    own = whisper_tiny.transcribe(clip("river"), word_timestamps=True)
    for kind in ("srt", "vtt"):
        assert post(file=clip("river"), response_format=kind).parse() == own.render(kind)
    verbose = partial(post, file=clip("river"), response_format="verbose_json")
    body = json.loads(verbose(timestamp_granularities=["word", "segment"]).text)
    assert (body["task"], body["language"], body["duration"]) == ("transcribe", "english", own.duration)
    assert body["text"] == "".join(segment["text"] for segment in body["segments"]).strip()
    assert all({key: type(segment[key]) for key in SEGMENT} == SEGMENT for segment in body["segments"])
    words = [(w.word.strip(" ,."), w.start, w.end) for segment in own.segments for w in segment.words]
    assert [(w["word"], w["start"], w["end"]) for w in body["words"]] == words and words[-1][0] == "cross"
    assert {"segments", "words"} & set(json.loads(verbose().text)) == {"segments"}
    assert {"segments", "words"} & set(json.loads(verbose(timestamp_granularities=["word"]).text)) == {
        "words"
    }


def test_options_reach_the_model(whisper, post, clip, whisper_tiny):
    def score(answer):
        return json.loads(answer.text)["segments"][0]["avg_logprob"]

    same = {"file": clip("thanks"), "response_format": "verbose_json", "prompt": "Hello.", "temperature": 0.3}
    own = partial(whisper_tiny.transcribe, clip("thanks"), initial_prompt="Hello.", temperature=0.3)
    expected = own(language="en", hotwords=["Ada", "Bo"]).segments[0].avg_logprob
    answer = post(**same, languages=["en"], keywords=["Ada", "Bo"], chunking_strategy={"type": "server_vad"})
    assert score(answer) == pytest.approx(expected, abs=1e-4)
    answer = whisper.client.audio.translations.with_raw_response.create(**same, model="openai/whisper-tiny")
    assert score(answer) == pytest.approx(own(task="translate").segments[0].avg_logprob, abs=1e-4)
    assert json.loads(answer.text)["task"] == "translate"
    assert (
        post(file=clip("thanks"), response_format="verbose_json", language="de").parse().language == "german"
    )


def test_silence_has_every_field(post):
    body = json.loads(post(file=encode("wav", np.zeros(8000), 16000), response_format="verbose_json").text)
    assert (body["text"], body["segments"], body["language"], body["duration"]) == ("", [], "unknown", 0.5)


def test_a_streams_deltas_join_to_its_text(post, clip):
    samples = np.concatenate([read(clip("garden")), np.zeros(16000, np.float32), read(clip("letter"))])
    answer = post(file=encode("wav", samples, 16000), stream=True)
    assert answer.headers["content-type"] == "text/event-stream"
    *deltas, done = answer.parse()
    assert {event.type for event in deltas} == {
        "transcript.text.delta"
    } and done.type == "transcript.text.done"
    assert "".join(event.delta for event in deltas) == done.text
    assert done.text.startswith("My") and "brother" in done.text


def test_concurrent_requests_get_their_own_text_and_warnings(whisper, post, clip):
    cut = encode("wav", read(clip("window")), 16000)[:-40000]
    files = {
        "potatoes": clip("garden"),
        "kitchen": cut,
        "horses": clip("river"),
        "lake": clip("mountain"),
    }
    prompts = ["", "", " ".join(map(str, range(300))) + ". Well, that was that.", ""]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda file, prompt: post(file=file, prompt=prompt), files.values(), prompts))
    bodies = [json.loads(answer.text) for answer in answers]
    assert [[word for word in files if word in body["text"]] for body in bodies] == [[word] for word in files]
    assert [[text.split()[0] for text in body["warnings"]] for body in bodies] == [
        [],
        ["file:"],
        ["initial_prompt"],
        [],
    ]
    again = post(file=cut, response_format="text")  # Python would show a warning only once
    assert json.loads(again.headers["x-warnings"]) == bodies[1]["warnings"]
    log = whisper.log.read_text()
    assert again.headers["x-request-id"] in log and not any(word in log for word in [*files, "Well"])


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"response_format": "diarized_json"}, "response_format"),
        ({"temperature": 1.5}, "temperature"),
        ({"include": ["logprobs"]}, "include[]"),
        ({"known_speaker_names": ["Ada"]}, "known_speaker_names[]"),
        ({"languages": ["en", "de"]}, "languages[]"),
        ({"languages": ["en"], "language": "en"}, "languages[]"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities[]"),
        ({"stream": True, "response_format": "srt"}, "stream"),
        ({"chunking_strategy": {"type": "server_vad", "threshold": 0.1}}, "chunking_strategy[threshold]"),
        ({"language": "elvish", "stream": True}, None),
    ],
)
def test_an_unsupported_option_is_refused(post, clip, refusal, options, param):
    status, error = refusal(post, file=clip("yes"), **options)
    assert (status, error["param"]) == (400, param)


@pytest.mark.parametrize("stream", [False, True])
def test_bad_audio_is_refused(post, refusal, stream):
    for data, cause in ((b"", "empty"), (b"not audio" * 999, "not an audio")):
        status, error = refusal(post, file=data, stream=stream)
        assert status == 400 and error["message"].startswith("file: ") and cause in error["message"]
    status, error = refusal(post, file=encode("wav", np.zeros(1500), 16000), stream=stream)
    assert (status, error["code"]) == (400, "audio_too_short")


def test_a_request_names_no_file_url_or_model(whisper, post, clip, refusal, tmp_path):
    (path := tmp_path / "a.ogg").write_bytes(clip("yes"))
    assert refusal(post, file=(str(path), b"x"))[0] == 400
    for playlist in (
        f"ffconcat version 1.0\nfile '{path}'\n",
        f"#EXTM3U\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n",
    ):
        assert refusal(post, file=("a.m3u8", playlist.encode()))[0] == 400
    as_text = {"Content-Type": "application/x-www-form-urlencoded"}
    status, body = whisper.ask("/v1/audio/transcriptions", f"model=whisper-1&file={path}", **as_text)
    assert (status, body["error"]["param"]) == (400, "file")
    status, error = refusal(post, file=clip("yes"), model="base")
    assert (status, error["code"]) == (404, "model_not_found")


def test_a_bad_body_is_refused_and_not_logged(whisper):
    before = whisper.log.read_text()
    for body in (b"", b"secret", multipart(b"secret")[:-30], multipart(b"x").replace(b"name=", b"n=")):
        assert whisper.ask("/v1/audio/transcriptions", body, **MULTIPART)[0] == 400
    assert whisper.log.read_text() == before


def test_limits_of_size_and_duration(whisper, post, refusal):
    assert refusal(post, file=bytes(8_000_000))[0] == 413
    ask = partial(whisper.ask, "/v1/audio/transcriptions", **MULTIPART)
    assert ask(b"", **{"Content-Length": "8000001"})[0] == 413  # before any of it is sent
    assert ask(iter([multipart(bytes(20_000_000))]), Connection="close")[0] == 413  # of no stated length
    status, error = refusal(post, file=encode("flac", np.zeros(3001 * 1000), 1000))
    assert (status, error["code"]) == (413, "audio_too_long") and "3000 seconds" in error["message"]


@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_client_that_leaves_cancels_its_work(whisper, clip, stream):
    """The whole would take minutes."""
    before, body = whisper.log.read_text(), multipart(clip("letter") * 300, stream=stream)
    connection = whisper.begin("/v1/audio/transcriptions", body, **MULTIPART)
    whisper.wait_for_requests(1)
    connection.close()
    whisper.wait_for_requests(0)
    assert whisper.log.read_text() == before


def test_voxtral_transcribes_too(voxtral, clip, refusal):
    post = partial(
        voxtral.client.audio.transcriptions.with_raw_response.create, model="whisper-1", file=clip("yes")
    )
    (segment,) = json.loads(post(response_format="verbose_json").text)["segments"]
    assert {key: type(segment[key]) for key in SEGMENT} == SEGMENT
    assert refusal(post, response_format="verbose_json", timestamp_granularities=["word"])[0] == 400
    assert refusal(voxtral.client.audio.translations.create, model="whisper-1", file=clip("yes"))[0] == 400
