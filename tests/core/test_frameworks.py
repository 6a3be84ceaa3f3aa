"""The reference on other array modules, against the upstream goldens. torch and MLX run where installed."""

import importlib.util
import shutil
import subprocess
import sys

import numpy as np
import pytest
from pages import ROOT
from safetensors.numpy import load_file
from scipy import special

import refimpl
from refimpl.backend import Ops
from refimpl.reference import auristream, mel, sampling, voxtral, whisper
from refimpl.reference.generate import generate
from refimpl.reference.layers import final, kv_shape, positions
from refimpl.reference.ops import ArrayOps
from refimpl.reference.sampling import Rules, Timestamps
from refimpl.reference.weights import KV

GOLDEN = ROOT / "golden"
WHISPER = load_file(GOLDEN / "whisper" / "random.safetensors")
VOXTRAL = load_file(GOLDEN / "voxtral" / "tensors.safetensors")
AURISTREAM = load_file(GOLDEN / "auristream" / "expected.safetensors")
spec = importlib.util.spec_from_file_location("voxtral_inputs", GOLDEN / "voxtral" / "inputs.py")
spec.loader.exec_module(inputs := importlib.util.module_from_spec(spec))


@pytest.fixture(params=["array_api_strict", "jax.numpy", "torch", "mlx.core"])
def module(request):
    return pytest.importorskip(request.param)


def load(family, backend, dtype=None):
    return refimpl.load(GOLDEN / family / "checkpoint", backend, dtype)


def close(ours, theirs, tolerance=1e-4):
    assert ours.shape == theirs.shape
    assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)


def kept_rows(x, golden):
    return x[np.linspace(0, len(x) - 1, len(golden)).round().astype(int)]


def test_whisper(module):
    model, tokens, prompt = load("whisper", module), WHISPER["tokens"].tolist(), WHISPER["prompt"].tolist()
    assert model.backend == module.__name__
    encoded = model.encode(WHISPER["audio"])
    close(encoded[WHISPER["positions"]], WHISPER["model.encoder.layer_norm"])
    close(model.logits(tokens, encoded), WHISPER["proj_out"])
    assert (
        prompt + model.generate(prompt, encoded, len(tokens) - len(prompt), stop_tokens=()).tokens == tokens
    )
    states = model.embed(WHISPER["audio"])
    close(states, encoded[: len(states)])


def test_voxtral(module):
    model, tokens = load("voxtral", module), VOXTRAL["one_clip/tokens"]
    rows = model.encode(inputs.clips("one_clip"))
    close(kept_rows(model.logits(tokens, rows), VOXTRAL["one_clip/logits"]), VOXTRAL["one_clip/logits"])
    assert model.generate(tokens, rows, 12, stop_tokens=()).tokens == VOXTRAL["one_clip/greedy"].tolist()
    states = model.embed(inputs.clips("one_clip")[0], layers=len(model.weights.encoder.blocks) + 1)
    close(states, rows[: len(states)])


def test_auristream(module):
    model, ids = load("auristream", module), AURISTREAM["tokens"][0]
    close(model.logits(ids), AURISTREAM["logits.0"])
    close(model.embed(ids, "all")[:, 5::6], AURISTREAM["states.None"])
    assert model.generate(ids[:7], max_new_tokens=12).tokens == AURISTREAM["greedy"].tolist()


def test_the_plain_loop_draws_what_the_engine_draws(module):
    """The loop chooses its tokens in the framework too, with every rule."""
    rules = Rules((), (1, 2), (41,), Timestamps(30, 40, 5, 60), top_k=9, top_p=0.9)
    model, prompt = load("auristream", module), AURISTREAM["tokens"][0, :7].tolist()
    engine = load("auristream", "cpu").run([refimpl.engine.Request(prompt, 12, None, 1.5, 3, rules)], 1)
    assert (
        generate(model.ops, model.weights, auristream.states, prompt, None, 12, rules, 1.5, 3)
        == engine[0].best.tokens
    )


def test_the_plain_loop_gives_upstreams_greedy_tokens():
    ops, w = ArrayOps(), load("voxtral", "numpy").weights
    audio = voxtral.encode(ops, w, mel.log_mel(ops, padded(inputs.clips("one_clip")[0]), 128))[0]
    tokens = generate(ops, w.decoder, voxtral.states, VOXTRAL["one_clip/tokens"], audio, 12)
    assert tokens == VOXTRAL["one_clip/greedy"].tolist()


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_narrow_weights(module, dtype):
    ids = AURISTREAM["tokens"][0]
    close(load("auristream", module, dtype).logits(ids), load("auristream", "numpy", dtype).logits(ids))


def test_an_ops_instance_is_used_as_it_is():
    class Counting(Ops):
        xp = pytest.importorskip("array_api_strict")
        calls = 0

        def rms_norm(self, x, w):
            self.calls += 1
            return super().rms_norm(x, w)

    model = load("auristream", ops := Counting())
    close(model.logits(AURISTREAM["tokens"][0]), AURISTREAM["logits.0"])
    assert ops.calls == 2 * len(model.weights.blocks) + 1


@pytest.mark.parametrize(
    ("backend", "dtype", "cause"),
    [(42, None, "array module"), (sys, None, "not an array module"), (Ops(), "int8", "itself")],
)
def test_what_is_not_a_backend(backend, dtype, cause):
    with pytest.raises(refimpl.InputError, match=cause):
        load("auristream", backend, dtype)


def test_float64_is_not_silently_narrowed():
    with pytest.raises(refimpl.InputError, match="float64"):
        load("auristream", pytest.importorskip("jax.numpy"), "float64")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-7), ("float64", 1e-15)])
def test_the_portable_erf_is_exact(dtype, tolerance):
    x = np.concatenate([np.linspace(-8, 8, 20001), [-1e30, 1e30]]).astype(dtype)
    assert np.abs(ArrayOps(np, dtype).erf(x) - special.erf(x.astype(np.float64))).max() < tolerance


def test_the_hash_is_lowbias32():
    def exact(x):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    values = np.array([0, 1, 2**31, 2**32 - 1, 0xDEADBEEF], np.uint32)
    assert sampling.hash32(values.view(np.int32)).view(np.uint32).tolist() == list(
        map(exact, values.tolist())
    )


def padded(samples):
    return np.pad(samples, (0, mel.WINDOW_SAMPLES - len(samples)))[None]


def whisper_logits(ops, w, samples, tokens):
    audio = whisper.cross_kv(ops, w.decoder, whisper.encode(ops, w.encoder, mel.log_mel(ops, samples, 80)))
    x = final(whisper.states(ops, w.decoder, tokens, positions(ops, *tokens.shape), None, audio))
    return ops.logits(x, w.decoder.norm, w.decoder.head)[0]


def voxtral_logits(ops, w, samples, tokens):
    audio = voxtral.encode(ops, w, mel.log_mel(ops, samples, 128))[0]
    x = final(voxtral.states(ops, w.decoder, tokens, positions(ops, *tokens.shape), None, audio))
    return ops.logits(x, w.decoder.norm, w.decoder.head)[0]


@pytest.mark.parametrize(
    ("family", "forward", "samples", "tokens", "expected"),
    [
        ("whisper", whisper_logits, WHISPER["audio"], WHISPER["tokens"], WHISPER["proj_out"]),
        (
            "voxtral",
            voxtral_logits,
            inputs.clips("one_clip")[0],
            VOXTRAL["one_clip/tokens"],
            VOXTRAL["one_clip/logits"],
        ),
    ],
    ids=["whisper", "voxtral"],
)
def test_jit_and_gradients_to_the_waveform(family, forward, samples, tokens, expected):
    jax = pytest.importorskip("jax")
    model, samples, tokens = load(family, jax.numpy), padded(samples), tokens[None].astype(np.int32)

    def loss(w, x):
        logits = forward(model.ops, w, x, tokens)
        return logits[-1, 7], logits

    gradient, logits = jax.jit(jax.grad(loss, argnums=1, has_aux=True))(model.weights, samples)
    close(kept_rows(np.asarray(logits), expected), expected)
    # The slope along the gradient, by differences in float64 on numpy.
    exact, gradient = load(family, "cpu", "float64"), np.asarray(gradient, np.float64)
    step = 1e-7 * gradient / np.linalg.norm(gradient)
    up, down = (forward(exact.ops, exact.weights, samples + d, tokens)[-1, 7] for d in (step, -step))
    assert (up - down) / 2e-7 == pytest.approx(np.linalg.norm(gradient), rel=0.01)


def test_a_decode_step_under_jit_returns_its_kv_cache():
    jax = pytest.importorskip("jax")
    model, ids = load("auristream", jax.numpy), AURISTREAM["tokens"][:1].astype(np.int32)

    @jax.jit
    def step(w, caches, token, pos):
        return model.ops.logits(
            final(auristream.states(model.ops, w, token, pos, caches)), w.norm, w.head
        ), caches

    empty, found = jax.numpy.zeros((1, 18, *kv_shape(model.weights))), []
    caches = [KV(empty, empty) for _ in model.weights.blocks]
    for t in range(18):
        logits, caches = step(model.weights, caches, ids[:, t : t + 1], np.array([[t]], np.int32))
        found.append(logits[0, 0])
    close(np.array(found), AURISTREAM["logits.0"])


def test_the_reference_can_be_copied_out_whole(tmp_path):
    shutil.copytree(ROOT / "refimpl" / "reference", tmp_path / "mine")
    names = ", ".join(f"mine.{path.stem}" for path in (tmp_path / "mine").glob("[a-z]*.py"))
    code = f"import sys, {names}; print('refimpl' in sys.modules, 'scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "False False\n"


def test_the_minimal_example(tmp_path):
    import soundfile

    soundfile.write(path := tmp_path / "talk.wav", *soundfile.read(ROOT / "examples" / "sample.flac"))
    text = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "minimal_whisper.py", path], text=True
    )
    assert text.startswith("The morning train left the station") and "coffee was still warm" in text


@pytest.mark.parametrize("name", ["array_api_strict", "torch"])
def test_transcribe(name, whisper_tiny):
    model, path = refimpl.load("tiny", pytest.importorskip(name)), ROOT / "tests" / "clips" / "thanks.ogg"
    got, expected = (one.transcribe(path, word_timestamps=True) for one in (model, whisper_tiny))
    assert got.text == expected.text != ""
    assert [(s.start, s.end) for s in got.segments] == [(s.start, s.end) for s in expected.segments]
