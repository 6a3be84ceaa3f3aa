"""Dumps as other people's code writes them."""

import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import refimpl
from refimpl import InputError
from refimpl.porting.steps import QUANTISED
from refimpl.reference.mel import mel_filters


def pick(dump, *names):
    return {name: dump[name] for name in ("audio", "tokens", *names) if name in dump}


def test_transformers_own_tensors_raise_no_alarm(golden, models):
    stored = load_file(golden / "whisper" / "random.safetensors")  # the encoder's are kept at a few rows only
    names = [name for name, x in stored.items() if x.ndim == 2 and len(x) == len(stored["tokens"])]
    report = refimpl.compare(pick(stored, *names), models["whisper"])
    assert report.ok and len(report.rows) == len(names) > 25


def test_the_auristream_authors_tensors_raise_no_alarm(golden, models):
    stored = load_file(golden / "auristream" / "expected.safetensors")
    dump = {name.removeprefix("layers."): x for name, x in stored.items() if name.startswith("layers.")}
    report = refimpl.compare(dump | {"tokens": stored["tokens"][0, :6]}, models["auristream"])
    assert report.ok and len(report.rows) == len(dump)


@pytest.mark.parametrize("case", ["whisper", "voxtral", "auristream"])
def test_a_trace_agrees_with_or_without_its_batch_axis(traces, models, case):
    report = refimpl.compare({name: x.squeeze() for name, x in traces[case].items()}, models[case])
    assert (report.ok, report.first, report.cause, report.unknown) == (True, None, None, [])
    assert {row.name for row in report.rows} == traces[case].keys() - {"audio", "tokens"}


def test_convolutions_and_heads_in_either_layout(traces, models):
    names = ["mel", "mel.power", "model.audio_tower.conv1", "model.audio_tower.conv2"]
    rotated = "model.language_model.layers.0.self_attn.k_rot"
    dump = pick(traces["voxtral"]) | {
        name: traces["voxtral"][name].swapaxes(1, 2) for name in [*names, rotated]
    }
    report = refimpl.compare(dump, models["voxtral"])
    assert report.ok and len(report.rows) == 5


def test_a_square_tensor_is_read_in_the_layout_that_fits(models):
    dump = refimpl.trace(models["auristream"], tokens=[5, 9], only="*q_rot")  # two heads, two positions
    dump["h.0.attn.q_rot"] = dump["h.0.attn.q_rot"].swapaxes(1, 2)
    assert refimpl.compare(dump, models["auristream"]).ok


def test_a_mel_from_a_float64_fft_over_the_whole_clip(models, inputs):
    _, audio, _ = inputs["two chunks"]
    padded = np.pad(np.pad(audio, (0, 960_000 - len(audio))), 200, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][:-1]
    log = np.log10(np.maximum(abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2 @ mel_filters(128), 1e-10))
    mel = (np.maximum(log, log.max() - 8) + 4) / 4
    for form in (mel, mel.T, mel.reshape(2, 3000, 128).swapaxes(1, 2).astype("f4")):
        assert refimpl.compare({"audio": audio, "input_features": form}, models["voxtral"]).ok


def test_the_checkpoints_spellings_are_accepted_and_kept(traces, models):
    def hub(name):
        name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        return name.replace("lm_head", "language_model.lm_head")

    dump = {hub(name): x for name, x in traces["text"].items()}
    dump["language_model.lm_head"] = -dump["language_model.lm_head"]
    report = refimpl.compare(dump, models["voxtral"])
    assert (report.first, report.unknown) == ("language_model.lm_head", [])


def test_both_spellings_of_one_tensor_are_checked(traces, models):
    dump = pick(traces["text"], "lm_head") | {"logits": 2 * traces["text"]["lm_head"]}
    assert refimpl.compare(dump, models["voxtral"]).first == "logits"


def test_the_last_logits_alone_and_inputs_in_other_types(traces, models):
    trace = traces["whisper"]
    dump = {
        "audio": trace["audio"][None].astype("f8"),
        "decoder_input_ids": trace["tokens"][None].astype("f4"),
    }
    assert refimpl.compare(dump | {"logits": trace["proj_out"][0, -1]}, models["whisper"]).ok
    dump = pick(traces["text"], "model.language_model.norm") | {"logits": traces["text"]["lm_head"][0, -2]}
    assert refimpl.compare(dump, models["voxtral"]).first == "logits"


def test_padded_or_integer_audio(models, inputs):
    pcm = (inputs["whisper"][1] * 32768).astype(np.int16)
    mel = refimpl.trace(models["whisper"], pcm, [1], only="mel")["mel"]
    for audio in (pcm, np.pad(pcm / 32768, (0, 480_000 - len(pcm)))):
        assert refimpl.compare({"audio": audio, "mel": mel}, models["whisper"]).ok
    with pytest.warns(UserWarning, match="first 30 s"):
        assert refimpl.compare({"audio": np.pad(pcm, (0, 500_000)), "mel": mel}, models["whisper"]).ok


def test_a_dump_may_start_from_its_mel(traces, models):
    dump = pick(traces["whisper"], "mel", "proj_out")
    del dump["audio"]
    assert [(row.name, row.ok) for row in refimpl.compare(dump, models["whisper"]).rows] == [
        ("proj_out", True)
    ]


def test_a_batch(models):
    dump = refimpl.trace(models["auristream"], tokens=[[1, 2, 3, 4], [9, 8, 7, 6]])
    assert refimpl.compare(dump, models["auristream"]).ok
    dump["h.1"][1, 2] += 0.01
    assert refimpl.compare(dump, models["auristream"]).first == "h.1"


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_precision_comes_from_the_dump_or_the_caller(run, models, tmp_path, precision):
    dump, model = run("auristream", precision=precision), models["auristream"]
    np.savez(tmp_path / "port.npz", **dump)
    save_file(dump, saved := tmp_path / "port.safetensors")
    for port, stated in [(tmp_path / "port.npz", None), (saved, None), (dump, "float32")]:
        report = refimpl.compare(port, model, precision=stated)
        assert (report.ok, report.precision) == (True, precision)
    widened = {name: x.astype("f4") for name, x in dump.items()}
    assert refimpl.compare(widened, model, precision=precision).ok
    report = refimpl.compare(widened, model)
    assert report.cause == "16-bit rounding" and f"--precision {precision}" in report.detail


@pytest.mark.parametrize("dtype", QUANTISED)
@pytest.mark.parametrize("case", ["whisper", "text", "auristream"])
def test_a_quantised_port_passes_at_its_precision(models, inputs, case, dtype):
    family, audio, tokens = inputs[case]
    port = refimpl.load(models[family].folder, "cpu", dtype)
    given = {"tokens": np.array(tokens)} | ({} if audio is None else {"audio": audio})
    logits = port.logits(tokens, audio)
    report = refimpl.compare(given | {"logits": logits}, models[family], precision=dtype)
    assert (
        report.ok
        and report.precision == dtype
        and 1e-3 < report.rows[0].error < report.rows[0].tolerance < 0.5
    )
    if family == "auristream":
        assert "--precision int8" in refimpl.compare(given | {"logits": logits}, models[family]).notes[0]
        port.weights.blocks[1].attention.inv_freq[:] *= -1
        report = refimpl.compare(given | {"logits": port.logits(tokens)}, models[family], precision=dtype)
        if dtype == "int8":
            assert report.first == "logits"
        else:  # it is only three times fp8's noise, so the report must say what a pass is worth
            assert "could hide in the wide tolerance of logits" in report.notes[0]


def test_a_float32_run_saved_in_16_bits_audio_and_all(traces, models):
    names = ["mel.log", "mel", "model.encoder.layers.0", "proj_out"]
    dump = {name: x.astype(ml_dtypes.bfloat16) for name, x in pick(traces["whisper"], *names).items()}
    assert refimpl.compare(dump | {"tokens": traces["whisper"]["tokens"]}, models["whisper"]).ok


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite(traces, models, value):
    dump = {name: x.copy() for name, x in traces["auristream"].items()}
    dump["h.0"][0, 3, 7] = value
    report = refimpl.compare(dump, models["auristream"])
    assert (report.first, report.cause) == ("h.0", "NaN or infinity") and "[0, 3, 7]" in report.detail
    assert sum(not row.ok for row in report.rows) == 1


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.encoder.layers.0", lambda x: x[:, :50], "wrong shape"),
        ("model.encoder.layers.0", lambda x: x.swapaxes(1, 2), "wrong shape"),
        ("proj_out", lambda x: x[..., :-1], "wrong shape"),
        ("mel", lambda x: x[..., :100], "wrong shape"),
        ("mel", lambda x: x[..., :2997], "uncentred frames"),
        ("mel", lambda x: x * (np.arange(3000) < 100), "mel padded with zeros"),
    ],
)
def test_wrong_shapes_and_padding_diverge(traces, models, name, change, cause):
    report = refimpl.compare(
        pick(traces["whisper"]) | {name: change(traces["whisper"][name])}, models["whisper"]
    )
    assert (report.first, report.cause) == (name, cause)


def test_unknown_names_are_reported(traces, models):
    extra = {"h.7": np.zeros(3, "f2"), "note": np.array("text"), "h.0.attn.mask": np.ones(3, bool)}
    report = refimpl.compare(
        pick(traces["auristream"], "lm_head", "future_heads.0", "future_heads.1") | extra,
        models["auristream"],
    )
    assert report.precision == "float32"
    assert report.ok and report.unknown == sorted(extra) and "h.7" in str(report)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("whisper", {"proj_out": None}, "nothing to compare"),
        ("whisper", {"proj_out": None, "blocks.0": np.zeros(3)}, "nothing to compare.*blocks.0"),
        ("whisper", {"audio": None}, "no `audio`"),
        ("whisper", {"tokens": None}, "no `tokens`"),
        ("whisper", {"tokens": np.array([1, 999])}, "out of range"),
        ("whisper", {"tokens": np.array([1.5])}, "whole numbers"),
        ("whisper", {"audio": np.zeros((16000, 2))}, "mono"),
        ("whisper", {"audio": np.zeros(0)}, "no samples"),
        ("whisper", {"audio": np.full(9, np.nan)}, "NaN"),
        ("whisper", {"audio": np.zeros((2, 900))}, "batch of 2"),
        ("whisper", {"proj_out": np.zeros(3, complex)}, "not real numbers"),
        ("voxtral", {"tokens": np.array([1, 24, 24])}, "needs 375 placeholders"),
    ],
)
def test_a_dump_that_cannot_be_used(traces, models, case, change, message):
    dump = {
        name: x for name, x in (pick(traces[case], "proj_out", "lm_head") | change).items() if x is not None
    }
    with pytest.raises(InputError, match=message):
        refimpl.compare(dump, models[case])


def test_files_that_cannot_be_used(traces, models, tmp_path):
    dump = pick(traces["auristream"], "h.0")
    save_file(dump, tmp_path / "later.safetensors", {"format": "refimpl-trace", "version": "2"})
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "later.safetensors").read_bytes()[:-9])
    np.savez(tmp_path / "pickled.npz", **dump | {"h.0": np.array([{}])})
    (tmp_path / "cut.npz").write_bytes((tmp_path / "pickled.npz").read_bytes()[:-30])
    save_file(dump | {"h.0": dump["h.0"].astype(ml_dtypes.float8_e4m3fn)}, tmp_path / "fp8.safetensors")
    with zipfile.ZipFile(tmp_path / "torch.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    messages = {"later.safetensors": "version 2", "cut.safetensors": "truncated", "cut.npz": "damaged"}
    messages |= {"pickled.npz": "cannot be read", "fp8.safetensors": "h.0", "torch.pt": "never loaded"}
    for name, message in messages.items():
        with pytest.raises(InputError, match=f"{name}.*{message}"):
            refimpl.compare(tmp_path / name, models["auristream"])
