from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

import refimpl
from refimpl import InputError
from refimpl.audio import read
from refimpl.cli import main
from refimpl.reference import mel, whisper

close = partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-4)


def noise(seconds):
    """Loud only near its end, so that a mel floor taken window by window would be wrong."""
    samples = np.random.default_rng(0).standard_normal(round(16000 * seconds), np.float32) * 3e-6
    samples[-4000:] *= 1e5
    return samples


@pytest.fixture(scope="module")
def models(golden):
    return {name: refimpl.load(golden / name / "checkpoint", "cpu") for name in ("whisper", "voxtral")}


def test_whisper_layers_are_transformers_hidden_states(models, golden):
    expected = load_file(golden / "whisper" / "random.safetensors")
    states = models["whisper"].embed(expected["audio"], "all")
    assert states.shape == (3, 75, 128)
    real = expected["positions"] < 75
    for layer, name in [(1, "model.encoder.layers.0"), (2, "model.encoder.layer_norm")]:
        close(states[layer, expected["positions"][real]], expected[name].reshape(-1, 128)[real])


@pytest.mark.parametrize(
    ("family", "samples", "frames"),
    [
        ("whisper", 1, 1),
        ("whisper", 321, 2),
        ("whisper", 480_000, 1500),
        ("voxtral", 1280, 1),
        ("voxtral", 960_000, 750),
        ("voxtral", 480_001, 376),
    ],
)
def test_only_the_frames_of_real_audio_and_the_same_as_encode(models, family, samples, frames):
    model, audio = models[family], noise(samples / 16000)
    states = model.embed(audio)
    assert len(states) == frames
    close(states, model.encode(audio)[:frames])


@pytest.mark.parametrize(("overlap", "batch"), [(0, 2), (4, 1), (21, 1), (21, 2)])
def test_windows_are_cut_from_one_mel_and_averaged(models, monkeypatch, overlap, batch):
    model, audio = models["whisper"], noise(61.01 if overlap < 20 else 50)
    monkeypatch.setattr(model.ops, "encoder_batch_size", batch)
    features = mel.log_mel(model.ops, np.pad(audio, (0, 480_000))[None], 80)
    frames, start = -(-len(audio) // 320), 0
    sums, counts = np.zeros((frames + 1500, 128)), np.zeros((frames + 1500, 1))
    while not counts[frames - 1]:
        window = features[:, 2 * start : 2 * start + 3000]
        sums[start : start + 1500] += whisper.encode(model.ops, model.weights.encoder, window)[0]
        counts[start : start + 1500] += 1
        start += 1500 - 50 * overlap
    mean = sums[:frames] / counts[:frames]
    close(model.embed(audio, overlap=overlap), mean)
    unit = mean / np.linalg.norm(mean, axis=-1, keepdims=True)
    pooled = model.embed(audio, [0, 2], overlap=overlap, bins=20, normalize="l2")
    close(pooled[1], [unit[at : at + 1000].mean(axis=0) for at in range(0, frames, 1000)])


def test_learned_is_the_norm_that_reads_the_state(models):
    model, audio = models["whisper"], noise(1)
    raw, normed = model.embed(audio, [1, 2]), model.embed(audio, [1, 2], normalize="learned")
    close(normed[0], model.ops.layer_norm(raw[0], model.weights.encoder.blocks[1].attention.norm))
    close(normed[1], raw[1])


def test_voxtral_has_encoder_layers_and_then_the_projector(models):
    model, audio = models["voxtral"], noise(2)
    assert model.embed(audio, "all").shape == (3, 100, 64)
    assert model.embed(audio, 3, overlap=5).shape == (25, 96)
    with pytest.raises(InputError, match="projector"):
        model.embed(audio, [2, 3])


def test_batches_rates_and_bad_input(models):
    model = models["whisper"]
    assert [len(one) for one in model.embed([noise(1), noise(2)], 0, sample_rate=32000)] == [25, 50]
    assert len(model.embed(np.stack([noise(1)] * 2, axis=1), 0)) == 50  # stereo, not a batch
    for audio, options in [(noise(1)[:0], {}), (noise(1), {"overlap": 30}), (noise(1), {"hop": 31})]:
        with pytest.raises(InputError):
            model.embed(audio, **options)


def test_one_command_gives_the_same_rows_for_all_three(golden, tmp_path):
    clip = golden.parent / "examples" / "sample.flac"
    np.save(tmp_path / "tokens.npy", np.arange(len(read(clip)) // 80) % 64)
    for family, source in [("whisper", clip), ("voxtral", clip), ("auristream", tmp_path / "tokens.npy")]:
        output, folder = tmp_path / f"{family}.npz", golden / family / "checkpoint"
        assert main(["embed", str(source), "-m", str(folder), "--bins", "2", "-o", str(output)]) == 0
        stored = refimpl.load_embeddings(output)
        assert stored.start.tolist() == [0, 2, 4, 6, 8]
        assert stored.frames[:4].tolist() == [2 * stored.metadata["rate"]] * 4
        assert np.array_equal(stored.states[0], refimpl.load(folder).embed(source, bins=2))
