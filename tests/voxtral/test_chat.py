import io
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import refimpl
from refimpl.cli import main
from refimpl.engine.batch import Batch


def user(*content):
    parts = [part if isinstance(part, str) else {"type": "audio", "audio": part} for part in content]
    return {"role": "user", "content": parts}


def afresh(model, messages, count, **options):
    """The reply of the raw model, which keeps nothing."""
    tokens, clips = model.chat_prompt(messages)
    return model.generate(tokens, [clip.values for clip in clips], count, **options).tokens


def assert_cache_is_fresh(model, messages, count, **options):
    """Keys and values show a fault that a random model's tokens may not."""
    other = refimpl.load(model.folder, model.backend, "float32")
    other.chat(messages, count, **options)
    ours, theirs = (one.ops.to_numpy(cache_of(one)) for one in (model, other))
    np.testing.assert_allclose(ours, theirs[:, :, : ours.shape[2]], atol=1e-4)


def cache_of(model):
    return model.scheduler.batches.cache_of(model.prefixes.latest[1])


def test_later_turns_encode_only_new_audio(folder, inputs, encoded, backend):
    model = refimpl.load(folder, backend, "float32")
    messages, before = [], 0
    for turn, chunks in [(user(inputs.sound(2, 0), "A"), 1), (user("B"), 0), (user(inputs.sound(31, 1)), 2)]:
        messages.append(turn)
        encoded.clear()
        reply = model.chat(messages, 8)
        assert (len(encoded), reply.finish_reason) == (chunks, "length")
        assert reply.cached_tokens >= before
        assert reply.tokens == afresh(model, messages, 8)
        assert_cache_is_fresh(model, messages, 8)
        messages.append(reply.message)
        before = reply.prompt_tokens


@pytest.mark.parametrize(("limit", "fed"), [(3, 2), (9, 4)])
def test_the_last_token_of_a_cut_reply_is_not_taken_as_cached(model, script, monkeypatch, limit, fed):
    script(model, [*model.tokenizer.encode("1234"), 2])
    first = model.chat("A", limit)
    monkeypatch.undo()
    messages = [user("A"), first.message, user("B")]
    reply = model.chat(messages, 8)
    assert reply.cached_tokens == first.prompt_tokens + fed
    assert_cache_is_fresh(model, messages, 8)


def test_other_audio_of_the_same_length_is_not_taken_for_the_cached(model, inputs, tmp_path, encoded):
    messages, replies = [user(path := tmp_path / "clip.wav", "A")], []
    for seed in (0, 0, 1):
        soundfile.write(path, inputs.sound(29, seed), 16000)
        replies.append(model.chat(messages, 8))
    assert [reply.cached_tokens for reply in replies] == [0, replies[0].prompt_tokens - 1, 3]
    assert len(encoded) == 2
    assert replies[0].tokens == replies[1].tokens
    assert_cache_is_fresh(model, messages, 8)
    model.forget()
    assert model.chat(messages, 1).cached_tokens == 0


ACTIONS = st.tuples(st.sampled_from(["whole", "drop", "hold"]), st.integers(0, 3), st.sampled_from([None, 5]))


@given(st.lists(ACTIONS, min_size=2, max_size=6))
def test_any_order_of_turns_edits_and_abandoned_streams(folder, actions):
    model, messages, held = refimpl.load(folder, "cpu"), [], []
    model.ops.steps_per_sync = 3  # as on a GPU, several steps pass between looks
    for i, (action, keep, top_k) in enumerate(actions):
        messages = [*messages[: 2 * keep], user(f"Question {i}")]
        options = {"temperature": 0.8, "top_k": top_k, "seed": i}
        stream, wanted = (
            model.chat(messages, 10, stream=True, **options),
            afresh(model, messages, 10, **options),
        )
        text = stream.reply.text if action == "whole" else next(stream, "")
        assert_cache_is_fresh(model, messages, 10, **options)
        if action == "drop":
            stream.close()
        else:
            held.append((stream, wanted))
        messages = [*messages, {"role": "assistant", "content": text}]
    assert all(stream.reply.tokens == wanted for stream, wanted in held)


def test_a_suspended_stream_does_not_cost_the_next_turn_its_cache(model, inputs, encoded):
    messages = [user(inputs.sound(2, 0))]
    stream = model.chat(messages, 20, stream=True)
    assert (
        model.chat([*messages, {"role": "assistant", "content": next(stream)}, user("B")], 2).cached_tokens
        > 375
    )
    assert len(encoded) == 1


def test_threads(model):
    questions = [f"The same start, then {i}" for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda text: model.chat(text, 10).tokens, questions))
    assert replies == [afresh(model, text, 10) for text in questions]


def test_a_stream_comes_early_and_splits_no_character(model, script):
    text = "añ 語 🦉"
    script(model, [*(100 + byte for byte in text.encode()), 2])
    stream = model.chat("A", stream=True)
    assert next(stream) == "a"
    assert cache_of(model).shape[2] == 4  # nothing but the prompt has been read
    assert list(stream) == list(text[1:])
    assert (stream.reply.text, stream.reply.finish_reason) == (text, "stop")
    assert list(model.chat("A", 2, stream=True)) == ["a", "\ufffd"]


def test_a_batch_equals_its_rows(model, inputs):
    chats = [[user(inputs.sound(31, 0), "A")], [user("B")], [user(inputs.sound(1, 1), inputs.sound(2, 2))]]
    batch = model.chat(chats, 40, temperature=0.7, seed=5, batch_size=2)
    alone = [model.chat(chat, 40, temperature=0.7, seed=5 + i) for i, chat in enumerate(chats)]
    assert [reply.tokens for reply in batch] == [reply.tokens for reply in alone]


def test_a_reply_ends_with_the_context(edited, script):
    model = refimpl.load(edited({"max_position_embeddings": 20}), "cpu")
    script(model, [200])
    reply = model.chat("A")
    assert (reply.prompt_tokens + len(reply.tokens), reply.finish_reason) == (20, "length")


def test_function_calls(model, script):
    call = json.dumps([{"name": "f", "arguments": {"x": "é"}, "id": "abcdefghi"}], ensure_ascii=False)
    script(model, said := [*model.tokenizer.encode("Wait."), 9, *model.tokenizer.encode(call), 2])
    stream = model.chat("A", stream=True)
    assert "".join(stream) == stream.reply.text == "Wait."
    assert stream.reply.tool_calls[0]["function"] == {"name": "f", "arguments": '{"x": "é"}'}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "1"}
    assert model.chat_prompt([user("A"), stream.reply.message, result])[0][4:][: len(said)] == said
    cut = model.chat("A", 12)
    assert cut.text.startswith("Wait.[{") and not cut.tool_calls


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def command(folder, capsys, monkeypatch):
    def run(*arguments, stdin=None):
        monkeypatch.setattr(sys, "stdin", stdin or io.StringIO())
        status = main(["chat", *map(str, arguments), "-m", str(folder), "--backend", "cpu"])
        return status, *capsys.readouterr()

    return run


def test_the_command(model, inputs, tmp_path, command, encoded):
    soundfile.write(path := tmp_path / "a.wav", inputs.sound(1, 0), 16000)
    first = model.chat([user(path, "A")], 5)
    both = f"{first}\n{model.chat([user(path, 'A'), first.message, user('B')], 5)}\n"
    encoded.clear()
    status, out, err = command(path, "-p", "A", "-p", "B", "--max-new-tokens", 5)
    assert (status, out, len(encoded)) == (0, both, 1)
    assert err.count("the reply was cut at the token limit") == 2
    assert command(path, "--max-new-tokens", 5, stdin=io.StringIO("A\n"))[1] == f"{first}\n"
    typed = Terminal(f"/audio absent.wav\n/audio {path}\nA\n\nB\n")
    status, out, err = command("--max-new-tokens", 5, stdin=typed)
    assert (status, out) == (0, both)
    assert "absent.wav" in err


def test_the_command_refuses_before_it_loads(command, tmp_path, monkeypatch):
    monkeypatch.setattr("refimpl.cli.chat.load_model", None)
    soundfile.write(empty := tmp_path / "empty.wav", np.zeros(0), 16000)
    soundfile.write(long := tmp_path / "long.wav", np.zeros(44 * 60 * 1000, "int16"), 1000)
    for arguments, cause in [
        ([long], "long.wav: 44.0 minutes take 33000 tokens, which do not fit"),
        ([], "nothing to answer"),
        ([empty], "empty.wav"),
        (["a.wav", "--system", "S"], "no system prompt with audio"),
        (["-p", "A", "--top-p", 2], "top_p"),
        (["-p", "A", "--max-new-tokens", 0], "max_new_tokens"),
    ]:
        status, out, err = command(*arguments)
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert cause in err


def test_ctrl_c_in_a_terminal_stops_the_reply_and_keeps_the_audio(
    command, inputs, tmp_path, monkeypatch, encoded
):
    advance, steps = Batch.step, itertools.count()

    def interrupted(decoder):
        if next(steps) == 2:
            raise KeyboardInterrupt
        return advance(decoder)

    monkeypatch.setattr(Batch, "step", interrupted)
    soundfile.write(path := tmp_path / "a.wav", inputs.sound(1, 0), 16000)
    status, _, err = command(path, "--max-new-tokens", 5, stdin=Terminal("A\nB\n"))
    assert (status, err.count("was cut"), len(encoded)) == (0, 1, 1)
