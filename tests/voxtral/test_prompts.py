"""The tokenizer and the prompts against mistral-common's ids."""

import base64
import importlib
import io
import json
import shutil

import numpy as np
import pytest
import soundfile

import refimpl
from refimpl.voxtral.clips import Clip, rows_for
from refimpl.voxtral.messages import read_call, read_tool, read_turns
from refimpl.voxtral.prompts import chat_prompt, transcription_prompt
from refimpl.voxtral.tekken import Tekken


def with_audio(message):
    if not isinstance(message["content"], list):
        return message
    parts = [
        {"type": "audio", "audio": np.zeros(x["samples"])} if "samples" in x else x
        for x in message["content"]
    ]
    return {**message, "content": parts}


def assert_agrees(model, tekken, record):
    for name, chat in record["chats"].items():
        messages = [with_audio(message) for message in chat["messages"]]
        turns = read_turns(messages, lambda audio, _: Clip(audio, rows_for(model.weights, len(audio))))
        assert chat_prompt(tekken, turns, [read_tool(tool) for tool in chat["tools"] or ()]) == chat["ids"], (
            name
        )
    for case in record["transcriptions"]:
        rows = rows_for(model.weights, case["samples"])
        assert transcription_prompt(tekken, rows, case["language"]) == case["ids"]
    for text, ids in record["texts"]:
        assert tekken.encode(text) == ids
        assert tekken.decode([1, *ids, 2]) == text


def test_every_kind_of_request_and_generated_text(model, golden):
    record = json.loads((golden / "voxtral" / "prompts.json").read_text())
    assert_agrees(model, model.tokenizer, record)
    for chat in record["chats"].values():
        assert model.chat_prompt(list(map(with_audio, chat["messages"])), chat["tools"])[0] == chat["ids"]


def test_the_real_vocabulary_against_mistral_common_itself(model, golden, tmp_path, monkeypatch):
    package = pytest.importorskip("mistral_common")
    monkeypatch.syspath_prepend(golden / "voxtral")
    make = importlib.import_module("make_prompts")
    shipped = json.loads((make.files(package) / "data" / "tekken_240911.json").read_bytes())
    path = make.write(tmp_path / "tekken.json", make.tekken(shipped["vocab"], 1000, 131072))
    tekken = Tekken(path)
    assert_agrees(model, tekken, make.record(path, 5000))
    assert transcription_prompt(tekken, 0, "nl") == [1, 3, 25, 4, 9909, 24082, 1108, 34]
    assert all(tekken.decode([token]).strip().isprintable() for token in (128001, 128009, 128256))


def test_typed_control_strings_stay_text(model):
    text = "".join(model.tokenizer.controls)
    tokens, _ = model.chat_prompt(text)
    assert [token for token in tokens if token < model.tokenizer.first_text] == [1, 3, 4]
    assert model.tokenizer.decode(tokens) == text


def test_every_way_to_give_a_clip(model, inputs, tmp_path):
    path = tmp_path / "a clip.wav"
    soundfile.write(path, samples := inputs.sound(0.5, 0), 16000, "FLOAT")
    text = base64.b64encode(path.read_bytes()).decode()
    for part in [
        {"type": "audio", "path": path},
        {"type": "audio", "url": str(path)},
        {"type": "audio", "url": path.as_uri()},
        {"type": "audio", "base64": text},
        {"type": "audio", "audio": str(path)},
        {"type": "audio", "audio": samples},
        {"type": "audio", "audio": io.BytesIO(path.read_bytes())},
        {"type": "audio", "audio": {"array": samples, "sampling_rate": 16000}},
        {"type": "input_audio", "input_audio": {"data": text, "format": "wav"}},
        {"type": "input_audio", "input_audio": path.read_bytes()},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{text}"}},
        {"type": "audio_url", "audio_url": text},
        {"type": "audio_url", "audio_url": str(path)},
    ] * 2:  # a file object is read again in the next turn
        _, (clip,) = model.chat_prompt([{"role": "user", "content": [part]}])
        np.testing.assert_array_equal(clip.values, samples)
    slow = {"type": "audio", "audio": samples, "sampling_rate": 8000}
    assert len(model.chat_prompt([{"role": "user", "content": [slow]}])[1][0].values) == 2 * len(samples)


def test_mistral_commons_own_classes(model):
    messages = pytest.importorskip("mistral_common.protocol.instruct.messages")
    soundfile.write(file := io.BytesIO(), np.zeros(800), 16000, format="wav")
    audio = messages.AudioChunk(input_audio=base64.b64encode(file.getvalue()).decode())
    theirs = [
        messages.UserMessage(content=[audio, messages.TextChunk(text="a")]),
        messages.AssistantMessage(content="b"),
        messages.UserMessage(content="c"),
    ]
    assert model.chat_prompt(theirs)[0] == [1, 3, 25, *[24] * 375, 197, 4, 198, 2, 3, 199, 4]


CLIP = {"type": "audio", "audio": np.zeros(100)}


def user(*content):
    return {"role": "user", "content": list(content)}


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one"),
        (["hello"], "message 0: a message must be a dict"),
        ([{"role": "robot", "content": "a"}], "role must be one of"),
        ([{"role": "user"}], "no content"),
        ([user({"type": "text", "text": 3})], "'text' must be a string"),
        ([user({"type": "image", "path": "a.png"})], "'image' is not supported"),
        ([user({"type": "audio"})], "exactly one of"),
        ([user({"type": "audio", "path": "absent.wav"})], "absent.wav"),
        ([user({"type": "audio", "url": "https://audio.invalid/a.wav"})], "not downloaded"),
        ([user({"type": "audio", "base64": "not base64!"})], "not valid base64"),
        ([user({"type": "audio", "audio": np.zeros(0)})], "empty"),
        ([{"role": "system", "content": "a"}, user(CLIP)], "no system prompt with audio"),
        ([user("a"), {"role": "assistant", "content": [CLIP]}, user("b")], "only the user's"),
        ([user("a"), {"role": "assistant", "content": "b"}], "last message is the assistant's"),
        ([user("a"), {"role": "assistant", "content": "b", "prefix": True}, user("c")], "nothing may follow"),
        ([user("a"), {"role": "tool", "content": "b"}], "tool_call_id"),
        ([user("\x01" * 32765)], "32768 tokens, which leaves no room"),
        ([user(*[CLIP] * 88)], "no room for a reply in the model's context of 32768"),
        (
            [user({"type": "audio", "audio": np.zeros(44 * 60 * 16000, "f")})],
            "44.0 minutes take 33000 tokens",
        ),
    ],
)
def test_bad_conversations_are_refused_before_any_work(model, encoded, messages, cause):
    with pytest.raises(refimpl.InputError, match=cause):
        model.chat(messages, stream=True)
    assert not encoded


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.pop("vocab"), "not Voxtral's tokenizer"),
        (lambda data: data["vocab"].__delitem__(slice(300, None)), "incomplete"),
        (lambda data: data["special_tokens"].pop(24), r"no \[AUDIO\] token"),
        (lambda data: data["config"].update(version="v13"), "not v13"),
        (lambda data: data["config"].update(default_vocab_size=513), "does not match config.json"),
    ],
)
def test_a_wrong_tokenizer_file(folder, tmp_path, change, cause):
    path = shutil.copytree(folder, tmp_path / "copy") / "tekken.json"
    change(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))
    with pytest.raises(refimpl.CheckpointError, match=cause):
        refimpl.load(path.parent, "cpu").chat("Hi")


def test_deeply_nested_json_is_refused_or_kept_as_text(model):
    nested = {}
    for _ in range(100_000):
        nested = {"a": nested}
    with pytest.raises(refimpl.InputError, match="must be JSON"):
        model.chat_prompt("Hi", [{"function": {"name": "f", "parameters": nested}}])
    call = {"id": "a" * 9, "function": {"name": "f", "arguments": "[" * 100_000}}
    assert read_call(call)["arguments"] == "[" * 100_000
