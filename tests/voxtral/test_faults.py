"""One test for each fault of candle's Voxtral. Its mel and its batches are answered in test_golden.py,
its caches and its silent token limit in test_chat.py."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import refimpl
from refimpl.reference import voxtral, whisper
from refimpl.reference.ops import softmax
from refimpl.voxtral.clips import mel_chunks


def test_the_convolutions_use_the_exact_gelu(folder, inputs, expected, monkeypatch):
    model, name = refimpl.load(folder, "numpy"), "loud_then_quiet/model.audio_tower.layers.0"
    features = mel_chunks(model.ops, inputs.clips("loud_then_quiet")[0], 128)

    def error(gelu):
        states = whisper.encoder_states(model.ops, model.weights.encoder, features)
        with monkeypatch.context() as patch:
            patch.setattr(model.ops, "gelu", gelu)
            next(states)
        return np.abs(next(states)[0, 0] - expected[name][0]).max()

    def tanh(x):
        return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    assert error(model.ops.gelu) < 2e-5 < error(tanh)


def test_only_the_end_token_stops_and_only_new_tokens_are_returned(model, script):
    assert model.stop_tokens == (2,)
    script(model, said := [*[0] * 6, *[11] * 6, *[300] * 500, 2])
    made = model.generate([1, 3, 200, 4])
    assert (made.tokens, made.finish_reason) == (said[:-1], "stop")


def draws(model, count, **options):
    made = model.generate([[1, 200]] * count, None, 1, 1.0, seed=0, stop_tokens=[], **options)
    return [row.tokens[0] for row in made]


def test_top_p_keeps_the_token_that_crosses_it(model):
    p = softmax(np, model.logits([1, 200])[-1])
    first, second = np.argsort(-p)[:2]
    assert set(draws(model, 32, top_p=float(p[first]) / 2)) == {first}
    assert set(draws(model, 32, top_p=float(p[first] + p[second] / 2))) == {first, second}


def test_sampling_is_seeded_with_no_hidden_top_k_and_no_stray_zero(model):
    drawn = draws(model, 200, suppress_tokens=[0])
    assert drawn == draws(model, 200, suppress_tokens=[0])
    assert len(set(drawn)) > 50 and 0 not in drawn


@pytest.mark.parametrize(("samples", "rows"), [(1, 375), (480000, 375), (480001, 750)])
def test_each_chunk_begun_gives_375_rows_and_no_surplus(model, samples, rows):
    assert model.encode(np.full(samples, 0.1)).shape == (rows, 96)


def test_embed_keeps_a_row_per_frame_and_averages_overlaps_with_a_short_tail(model, inputs):
    audio = inputs.clips("loud_then_quiet")[0]
    rows = model.encode(audio)[:513]  # those that cover the 41 s
    np.testing.assert_allclose(model.embed(audio), rows, atol=1e-4)
    np.testing.assert_allclose(model.embed(audio, pool="mean"), rows.mean(axis=0), atol=1e-4)
    features = np.vstack(mel_chunks(model.ops, audio, 128))
    later = model.encode(features=features[2000:5000].T)  # the window from 20 s
    joined = np.vstack([rows[:250], (rows[250:375] + later[:125]) / 2, later[125:263]])
    np.testing.assert_allclose(model.embed(audio, overlap=10), joined, atol=1e-4)
    with pytest.raises(refimpl.InputError, match="overlap"):
        model.embed(audio, overlap=30)


def test_chunks_are_encoded_apart_and_must_be_whole(model, inputs):
    audio = inputs.sound(40, 0)
    features = mel_chunks(model.ops, audio, 128).swapaxes(1, 2)
    apart = np.vstack([model.encode(features=chunk) for chunk in features])
    model.ops.encoder_batch_size = 2
    np.testing.assert_allclose(model.encode(audio), apart, atol=1e-4)
    with pytest.raises(refimpl.InputError, match="3000"):
        model.encode(features=features[:, :, :2000])


@pytest.mark.parametrize(("placeholders", "seconds"), [(374, 1), (376, 1), (375, 31), (0, 1), (375, None)])
def test_placeholders_must_match_the_audio(model, encoded, placeholders, seconds):
    for method in (model.logits, model.generate):
        with pytest.raises(refimpl.InputError, match=f"the prompt has {placeholders} audio placeholders"):
            method([1, *[24] * placeholders], seconds and np.zeros(seconds * 16000))
    assert not encoded


def test_empty_audio_is_refused(model):
    for method in (model.encode, model.transcribe, model.embed, lambda audio: model.logits([1], audio)):
        with pytest.raises(refimpl.InputError, match=r"empty|no samples"):
            method(np.zeros(0))


def test_audio_rows_replace_their_placeholders_exactly(model):
    x, rows = np.full((2, 3, 1), np.inf), np.array([[1.0], [2.0], [3.0]])  # a blend would give NaN
    placed = voxtral.place_audio(model.ops, x, np.array([[0, 1, 1], [1, 0, 0]], bool), rows)
    assert placed.ravel().tolist() == [np.inf, 1, 2, 3, np.inf, np.inf]


def test_the_position_table_is_not_rounded_to_the_weights_type(edited, monkeypatch):
    monkeypatch.setattr("refimpl.checkpoints.loader.WIDEN_UP_TO", 0)  # as for a model of the real size
    path = (folder := edited()) / "model-00001-of-00002.safetensors"
    table = np.sin(np.arange(1500 * 64, dtype=np.float32)).reshape(1500, 64)
    save_file({**load_file(path), "audio_tower.embed_positions.weight": table}, folder / "new")
    (folder / "new").replace(path)
    encoder = refimpl.load(folder, "cpu").weights.encoder
    assert encoder.conv1.weight.dtype.name == "bfloat16"
    np.testing.assert_array_equal(encoder.positions.weight, table)


@pytest.mark.filterwarnings("ignore:overflow")
def test_the_encoder_is_clamped_in_float16(folder):
    model = refimpl.load(folder, "numpy")
    model.ops.dtype, encoder = np.dtype("float16"), model.weights.encoder
    first = encoder.blocks[0]
    down = first.mlp.down._replace(bias=1e5 * np.sign(first.mlp.down.bias))
    encoder = encoder._replace(blocks=(first._replace(mlp=first.mlp._replace(down=down)),))
    *_, last = whisper.encoder_states(model.ops, encoder, np.zeros((1, 40, 128)))
    assert (np.abs(last) == np.float16(64504)).all()
