"""Whisper against transformers' tensors: the tiny random checkpoint, and real whisper-tiny."""

from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file

import refimpl
from refimpl.porting.steps import Tracer
from refimpl.reference import mel, whisper
from refimpl.reference.layers import positions

FLOAT32 = 2e-5  # relative L2; the tanh GELU in one layer gives ten times as much


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module", params=["random", "tiny"])
def case(request, golden):
    """The golden tensors with their audio, and a function that opens the model on a backend."""
    expected = load_file(golden / "whisper" / f"{request.param}.safetensors")
    name = golden / "whisper" / "checkpoint"
    if request.param == "tiny":
        pytest.importorskip("av")
        from refimpl.audio import read

        name, expected["audio"] = "openai/whisper-tiny", read(golden.parent / "examples" / "sample.flac")
    return expected, cache(lambda backend, dtype="float32": refimpl.load(name, backend, dtype))


def run(ops, weights, expected):
    """Yields the name and value of the mel, and of each layer's output."""
    samples = np.zeros((1, mel.WINDOW_SAMPLES), ops.wide)
    samples[0, : len(expected["audio"])] = expected["audio"]
    yield "mel", (features := mel.log_mel(ops, ops.asarray(samples), 80))
    _, *states = whisper.encoder_states(ops, weights.encoder, features)
    yield from zip([block.name for block in weights.encoder.blocks], states, strict=True)
    yield weights.encoder.norm.name, (encoded := ops.layer_norm(states[-1], weights.encoder.norm))
    decoder, tokens = weights.decoder, ops.asarray(expected["tokens"][None])
    memory = list(whisper.cross_kv(ops, decoder, encoded))
    _, *states = whisper.states(ops, decoder, tokens, positions(ops, *tokens.shape), None, memory)
    yield from zip([block.name for block in decoder.blocks], states, strict=True)
    yield decoder.norm.name, (last := ops.layer_norm(states[-1], decoder.norm))
    yield "proj_out", ops.linear(last, decoder.head)


def sampled(x, expected):
    """The part of a tensor that the goldens keep."""
    rows = {1500: expected["positions"], 3000: expected["frames"]}.get(len(x), slice(None))
    return x[rows][:, expected["columns"] if x.shape[1] > 50_000 else slice(None)]


def test_every_layer(case, backend):
    expected, load = case
    ops = (model := load(backend)).ops
    with ops.active():
        got = {name: ops.to_numpy(x)[0] for name, x in run(ops, model.weights, expected)}
    assert len(got) == 4 + model.config["encoder_layers"] + model.config["decoder_layers"]
    for name, x in got.items():
        assert error(sampled(x, expected), expected[name]) < FLOAT32, name


def test_every_module_of_the_reference(golden):
    expected, seen = load_file(golden / "whisper" / "random.safetensors"), {}
    ops = Tracer("float32", {"fc1": "activation_fn"})
    ops.see = lambda name, x: seen.setdefault(name, x)
    list(run(ops, refimpl.load(golden / "whisper" / "checkpoint", "numpy").weights, expected))
    names = [name for name in expected if name.startswith("model.")]
    assert len(names) == 51
    for name in names:
        assert error(sampled(seen[name][0], expected), expected[name]) < FLOAT32, name


def test_logits_and_greedy_tokens(case, backend):
    expected, load = case
    model, tokens, prompt = load(backend), expected["tokens"].tolist(), expected["prompt"].tolist()
    encoded = model.encode(expected["audio"])
    assert error(sampled(model.logits(tokens, encoded), expected), expected["proj_out"]) < FLOAT32
    result = model.generate(prompt, encoded, len(tokens) - len(prompt), stop_tokens=())
    assert prompt + result.tokens == tokens


@pytest.mark.parametrize("name", ["numpy", "cpu"])
def test_float64(golden, name):
    expected = load_file(golden / "whisper" / "random.safetensors")
    model = refimpl.load(golden / "whisper" / "checkpoint", name, "float64")
    logits = model.logits(expected["tokens"], expected["audio"])
    assert logits.dtype == np.float64
    assert error(logits, expected["proj_out"]) < FLOAT32
