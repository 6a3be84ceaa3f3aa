"""The network against transformers' tensors."""

import json
import shutil

import numpy as np
import pytest

import refimpl
from refimpl.reference import voxtral, whisper
from refimpl.reference.layers import positions
from refimpl.voxtral.clips import mel_chunks

CASES = ["text", "one_clip", "loud_then_quiet", "two_clips"]


def error(ours, theirs):
    """Relative L2, over the evenly spaced rows that the golden keeps."""
    ours = ours.reshape(-1, ours.shape[-1])
    ours = ours[np.linspace(0, len(ours) - 1, len(theirs)).round().astype(int)]
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def test_every_layer(folder, inputs, expected):
    model = refimpl.load(folder, "numpy")
    ops, w, tokens = model.ops, model.weights, expected["loud_then_quiet/tokens"][None]
    found = {"mel": mel_chunks(ops, inputs.clips("loud_then_quiet")[0], 128)}
    _, *states = whisper.encoder_states(ops, w.encoder, found["mel"])
    found |= {layer.name: x for layer, x in zip(w.encoder.blocks, states)}
    found[w.encoder.norm.name] = frames = ops.layer_norm(states[-1], w.encoder.norm)
    found["model.multi_modal_projector"] = rows = voxtral.project(ops, w.projector, frames)
    _, *states = voxtral.states(ops, w.decoder, tokens, positions(ops, *tokens.shape), None, np.vstack(rows))
    found |= {layer.name: x for layer, x in zip(w.decoder.blocks, states)}
    assert len(found) == 7
    for name, x in found.items():
        assert error(x, expected[f"loud_then_quiet/{name}"]) < 1e-4, name


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_logits_and_greedy_tokens(folder, inputs, expected, case, backend):
    model, tokens = refimpl.load(folder, backend), expected[f"{case}/tokens"]
    audio = model.encode(inputs.clips(case)) if case != "text" else None
    assert error(model.logits(tokens, audio), expected[f"{case}/logits"]) < 1e-4
    assert model.generate(tokens, audio, 12, stop_tokens=[]).tokens == expected[f"{case}/greedy"].tolist()


def test_a_batch_of_unequal_requests_keeps_each_row_apart(model, inputs, expected):
    prompts = [expected[f"{case}/tokens"] for case in CASES]
    audio = [inputs.clips(case) for case in CASES]
    made = model.generate(prompts, audio, 12, stop_tokens=[], return_logits=True, batch_size=3)
    for case, row in zip(CASES, made):
        assert row.tokens == expected[f"{case}/greedy"].tolist()
        assert error(row.logits[:1], expected[f"{case}/logits"][-1:]) < 1e-4


@pytest.mark.parametrize("variant", ["relu", "mini", "small"])
def test_relu_and_one_layer_at_the_real_widths(golden, inputs, expected, tmp_path, variant):
    recipe = json.loads((golden / "voxtral" / "variants.json").read_text())[variant]
    model = refimpl.load(inputs.write_checkpoint(tmp_path / "model", **recipe), "cpu")
    shutil.rmtree(tmp_path / "model")
    logits = model.logits(expected["one_clip/tokens"], inputs.clips("one_clip"))
    assert error(logits, expected[f"{variant}/logits"]) < 1e-4


def test_trained_llama_weights(expected):
    model, tokens = refimpl.load("HuggingFaceTB/SmolLM2-135M-Instruct", "cpu"), expected["smol/tokens"]
    assert error(model.logits(tokens)[:, ::64], expected["smol/logits"]) < 1e-4
    assert model.generate(tokens, max_new_tokens=32).tokens == expected["smol/greedy"].tolist()
    assert model.net.weights.head.weight is model.net.weights.tokens.weight
    with pytest.raises(refimpl.InputError, match="plain Llama takes no audio"):
        model.logits(tokens, np.zeros(16000, np.float32))
