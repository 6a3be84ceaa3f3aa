"""Chat completions, on Voxtral's tiny random checkpoint."""

import base64
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from media import encode
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import refimpl
from refimpl.server.chat import ChatRequest, complete_chat

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
HELLO = [{"role": "user", "content": "Hello"}]


def audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}


@pytest.fixture
def model(checkpoint):
    return refimpl.load(checkpoint, "cpu")


@pytest.fixture
def chat(voxtral):
    return partial(voxtral.client.chat.completions.with_raw_response.create, model="checkpoint")


def test_a_reply_is_the_models_own_streamed_or_not(chat, model, clip):
    content = [audio_part(clip("yes")), {"type": "text", "text": "What is said?"}]
    sampling = {"temperature": 0.8, "top_p": 0.9, "seed": 5}
    own = model.chat([{"role": "user", "content": ["Be brief.", *content]}], 12, **sampling)
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": content}]
    usage = {
        "prompt_tokens": own.prompt_tokens,
        "completion_tokens": 12,
        "total_tokens": own.prompt_tokens + 12,
    }

    body = json.loads(
        chat(messages=messages, max_tokens=12, n=1, stop=None, frequency_penalty=0.0, **sampling).text
    )
    assert ChatCompletion.model_validate(body).model == "checkpoint" and body["usage"] == usage
    assert body["choices"] == [{"index": 0, "message": own.message, "finish_reason": "length"}]

    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    text = (
        chat(messages=messages, max_completion_tokens=12, **streamed, **sampling)
        .http_response.read()
        .decode()
    )
    *events, done, _ = text.split("\n\n")
    *chunks, end, last = (ChatCompletionChunk.model_validate_json(e.removeprefix("data: ")) for e in events)
    assert done == "data: [DONE]" and chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == own.text
    assert (end.choices[0].finish_reason, last.choices, last.usage.to_dict()) == ("length", [], usage)


def test_a_system_prompt_and_tools_reach_the_model(chat, model):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
    ]
    messages.append({"role": "tool", "tool_call_id": "abcdefghi", "content": "3"})
    for choice, tools in (("auto", [TOOL]), ("none", None)):
        answer = chat(messages=messages, tools=[TOOL], tool_choice=choice, max_tokens=4).parse()
        own = model.chat(messages, 4, tools=tools)
        assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (
            own.text,
            own.prompt_tokens,
        )


def test_tool_calls(model, monkeypatch):
    """Random weights make none, so the tokens are scripted, in this process."""
    tekken = model.tokenizer
    said = [tekken.control("[TOOL_CALLS]"), *tekken.encode('[{"name": "add", "arguments": {"a": 1}}]'), 2]
    monkeypatch.setattr(
        model.ops, "sample", lambda _, rows, __: np.take(said, rows.num_generated, mode="clip")
    )
    call = SimpleNamespace(name="a", warnings=[], emit=(events := []).append)
    given = partial(ChatRequest, model="a", messages=HELLO, tools=[TOOL])
    whole = ChatCompletion.model_validate(complete_chat(call, model, given(), 60))
    complete_chat(call, model, given(stream=True), 60)
    state = ChatCompletionStreamState()
    for event in filter(None, events):
        state.handle_chunk(ChatCompletionChunk.model_validate(event))
    for (choice,) in (whole.choices, state.get_final_completion().choices):
        function = choice.message.tool_calls[0].function
        assert (choice.finish_reason, function.name, function.arguments) == ("tool_calls", "add", '{"a": 1}')


def test_a_message_opens_no_path_or_url(chat, clip, refusal, voxtral, tmp_path):
    (path := tmp_path / "a.ogg").write_bytes(clip("yes"))
    for place in (str(path), path.as_uri(), f"http://127.0.0.1:{voxtral.port}/health"):
        parts = [
            {"type": kind, key: place}
            for kind in ("audio", "input_audio")
            for key in ("path", "audio", "url")
        ]
        parts += [
            {"type": "audio_url", "audio_url": {"url": place}},
            {"type": "input_audio", "input_audio": place},
        ]
        parts += [{"type": "input_audio", "input_audio": {key: place}} for key in ("data", "url")]
        for part in parts:
            assert refusal(chat, messages=[{"role": "user", "content": [part]}], max_tokens=1)[0] == 400


@pytest.mark.parametrize(
    "options",
    [
        {"n": 2},
        {"stop": ["a"]},
        {"modalities": ["text", "audio"]},
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
        {"presence_penalty": 1},
        {"max_tokens": 0},
        {"top_p": 2},
        {"messages": []},
        {"messages": [{"role": "user", "content": [audio_part(b"not audio")]}], "stream": True},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_done_is_refused(chat, refusal, options):
    assert refusal(chat, **{"messages": HELLO, "max_tokens": 1} | options)[0] == 400


def test_other_refusals(chat, refusal, voxtral, whisper):
    many = [audio_part(encode("wav", np.zeros(1600), 16000))] * 100
    assert refusal(chat, messages=[{"role": "user", "content": many}])[0] == 413
    assert refusal(chat, messages=HELLO, model="tiny")[0] == 404
    assert refusal(whisper.client.chat.completions.create, messages=HELLO, model="tiny")[0] == 400
    for body in (b"{", b"[]", b"\xff", b"[" * 100000, rb'{"model": "\ud800", "messages": []}'):
        assert voxtral.ask("/v1/chat/completions", body)[0] == 400
