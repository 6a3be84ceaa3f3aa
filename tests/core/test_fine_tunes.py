"""Every stored tensor and setting is used or refused. Expected values are transformers' and peft's."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from pages import ROOT
from safetensors.numpy import load_file, save_file

import refimpl
from refimpl import CheckpointError, InputError

GOLDEN, SAMPLE = ROOT / "golden" / "checkpoints", ROOT / "examples" / "sample.flac"
IDS, TABLE, ADAPTER = [1, 50, 60, 399], "model.decoder.embed_tokens.weight", "adapter_model.safetensors"
TOKENS = json.loads((GOLDEN / "tokens.json").read_text())


def edit_json(path, **values):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.unlink(missing_ok=True)  # it may be a link into the cache
    path.write_text(json.dumps(content | values))


def edit_tensors(path, change):
    tensors = change(load_file(path))
    path.unlink()
    save_file(tensors, path)


def assert_golden(folder, name):
    model = refimpl.load(folder, "numpy")
    audio = load_file(ROOT / "golden" / "whisper" / "random.safetensors")["audio"]
    got = model.logits(IDS, None if name == "voxtral" else audio)
    expected = load_file(GOLDEN / "logits.safetensors")[name]
    assert np.linalg.norm(got - expected) < 1e-4 * np.linalg.norm(expected)
    return model


@pytest.fixture
def adapter(tmp_path, folder):
    def make(name="patterns", base=folder, **settings):
        copy = shutil.copytree(GOLDEN / name, tmp_path / "adapter")
        edit_json(copy / "adapter_config.json", **{"base_model_name_or_path": str(base)} | settings)
        return copy

    return make


@pytest.fixture
def tiny(whisper_tiny, tmp_path):
    (copy := tmp_path / "tiny").mkdir()
    for name in (
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "vocab.json",
    ):
        (copy / name).symlink_to(whisper_tiny.folder / name)
    return copy


# Tensors.


def test_a_head_that_differs_under_a_tied_config_is_used(folder):
    edit_tensors(folder / "model.safetensors", lambda all: all | {"proj_out.weight": all[TABLE][::-1].copy()})
    assert_golden(folder, "another head")


@pytest.mark.parametrize("keep", [dict.get, dict.pop])
def test_a_tied_pair_is_one_matrix_whichever_is_stored(folder, keep):
    edit_tensors(folder / "model.safetensors", lambda all: {"proj_out.weight": keep(all, TABLE)} | all)
    decoder = assert_golden(folder, "only the head").weights.decoder
    assert decoder.head.weight is decoder.tokens.weight


def test_scale_embedding_does_nothing_as_in_transformers(folder, configure):
    configure(scale_embedding=True)
    assert_golden(folder, "scale_embedding")


@pytest.mark.parametrize(
    ("family", "values", "named"),
    [
        ("whisper", {"encoder_layers": 1}, "model.encoder.layers.1.fc1.bias"),
        ("whisper", {"decoder_layers": 1}, "model.decoder.layers.1."),
        ("voxtral", {"num_hidden_layers": 1}, "layers.1.input_layernorm"),
        ("auristream", {"n_layer": 1}, "h.1.attn"),
        ("auristream", {"n_pred_steps": 2}, "future_heads.1.weight"),
        ("auristream", {"bias": False}, "h.0.mlp.c_fc.bias"),
        ("whisper", {"encoder_layers": 10**9}, "encoder_layers must be"),
        ("whisper", {"decoder_layers": 10**7}, "layers.2.self_attn.q_proj.weight is missing"),
        ("whisper", {"decoder_attention_heads": 10**9}, "decoder_attention_heads must be"),
        ("voxtral", {"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ("voxtral", {"head_dim": 10**9}, "head_dim must be"),
        ("voxtral", {"is_causal": False}, "is_causal"),
        ("auristream", {"n_pred_steps": 10**9}, "n_pred_steps must be"),
        ("auristream", {"n_layer": 10**7}, "h.2.norm1.weight is missing"),
    ],
)
def test_a_config_that_does_not_fit_the_tensors_is_refused(golden, tmp_path, family, values, named):
    folder = shutil.copytree(golden / family / "checkpoint", tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(values)
    edit_json(folder / "config.json", **config)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=named):
            refimpl.load(folder, "numpy")
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_tensor_stored_twice_is_refused(folder):
    edit_tensors(folder / "model.safetensors", lambda all: all | {TABLE.removeprefix("model."): -all[TABLE]})
    with pytest.raises(CheckpointError, match=r"no place for .*embed_tokens"):
        refimpl.load(folder, "numpy")


# LoRA.


@pytest.mark.parametrize("name", ["patterns", "head", "resized", "saved", "voxtral"])
@pytest.mark.parametrize("beside", [False, True])
def test_lora_is_merged(adapter, golden, name, beside):
    base = golden / ("voxtral" if name == "voxtral" else "whisper") / "checkpoint"
    folder = adapter(name, "/another/machine" if beside else base)
    if beside:
        shutil.copytree(base, folder, dirs_exist_ok=True)
    model = assert_golden(folder, name)
    assert model.folder == folder
    if name == "voxtral":
        assert model.tokenizer.size == 512


def test_an_adapters_files_come_before_its_bases(tiny, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    save_file({}, folder / ADAPTER)
    edit_json(folder / "adapter_config.json", peft_type="LORA", base_model_name_or_path=str(tiny))
    edit_json(tiny / "generation_config.json", language="de")
    assert refimpl.load(folder, "numpy").default_options == {"language": "de"}
    edit_json(folder / "generation_config.json", language="fr")
    assert refimpl.load(folder, "numpy").default_options == {"language": "fr"}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"r": 4}, "has shape"),
        ({"lora_alpha": "big"}, "lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        (
            {"base_model_name_or_path": "/another/machine"},
            "base_model_name_or_path: /another/machine: no such",
        ),
    ],
)
def test_other_adapters_are_refused_by_name(adapter, settings, named):
    with pytest.raises(CheckpointError, match=named):
        refimpl.load(adapter(**settings), "numpy")


def test_an_adapter_for_other_layers_is_refused(adapter):
    folder = adapter("head")
    edit_tensors(folder / ADAPTER, lambda all: {n.replace("layers.1", "layers.7"): x for n, x in all.items()})
    with pytest.raises(CheckpointError, match=r"no place for .*layers\.7"):
        refimpl.load(folder, "numpy")


def test_a_pickled_adapter_beside_its_base_is_refused(adapter, folder):
    shutil.copytree(adapter(), folder, dirs_exist_ok=True)
    (folder / ADAPTER).rename(folder / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="pickled adapter"):
        refimpl.load(folder, "numpy")


# Added tokens.


def add_token(folder, older_files=False):
    def grow(tensors):
        table = tensors[TABLE]
        return tensors | {TABLE: np.vstack([table, table[264] + 0.05 * (table[264] - table.mean(0))])}

    edit_tensors(folder / "model.safetensors", grow)
    edit_json(folder / "config.json", vocab_size=51866)
    listed = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    listed += [{"id": 51865, "content": " THE", "special": False}]
    edit_json(folder / "tokenizer.json", added_tokens=listed)
    if older_files:
        (folder / "tokenizer.json").unlink()
        edit_json(folder / "added_tokens.json", **{token["content"]: token["id"] for token in listed})
    return folder


@pytest.mark.parametrize("older_files", [False, True])
def test_an_added_token_is_emitted_decoded_and_encoded(tiny, older_files):
    model, expected = refimpl.load(add_token(tiny, older_files), "cpu"), TOKENS["added"]
    made = model.generate(expected["tokens"][:4], audio=SAMPLE, max_new_tokens=60)
    assert made.tokens == expected["tokens"][4:-1] and model.tokenizer.decode(made.tokens) == expected["text"]
    assert model.tokenizer.encode("In THE end") == expected["encoded"]


@pytest.mark.parametrize("sequential", [False, True])
def test_an_added_token_is_transcribed(tiny, sequential):
    result = refimpl.load(add_token(tiny), "cpu").transcribe(
        SAMPLE, word_timestamps=True, sequential=sequential
    )
    words = [word for segment in result.segments for word in segment.words]
    assert result.language == "en" and result.text.count(" THE ") == TOKENS["added"]["text"].count(" THE ")
    assert [word.word for word in words].count(" THE") == 3 and all(word.probability > 0.05 for word in words)


def test_added_tokens_without_their_tokenizer_are_refused(tiny):
    (add_token(tiny) / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match="save the model's own tokenizer"):
        refimpl.load(tiny, "cpu").transcribe(SAMPLE)


# Settings.


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"forced_decoder_ids": None}, {}),  # config.json, as OpenAI published it, forces English
        ({"forced_decoder_ids": [[1, 50259], [2, 50359]], "_from_model_config": True}, {}),
        ({"forced_decoder_ids": [[1, 50259], [2, 50359]]}, {"language": "en"}),
        (
            {"forced_decoder_ids": [[1, 50261], [2, 50358], [3, 50363]]},
            {"language": "de", "task": "translate"},
        ),
        ({"forced_decoder_ids": [[1, 50261], [2, 50358]], "language": "french"}, {"language": "fr"}),
        ({"language": "<|hi|>", "task": "transcribe"}, {"language": "hi"}),
        ({"task": "translate", "num_beams": 2}, {"task": "translate", "beam_size": 2}),
        ({"condition_on_prev_tokens": False}, {"condition_on_previous_text": False}),
        ({"suppress_tokens": []}, {"suppress_tokens": ()}),
    ],
)
def test_default_options(tiny, settings, expected):
    edit_json(tiny / "generation_config.json", **settings)
    assert refimpl.load(tiny, "cpu").default_options == expected


def test_transcribe_follows_the_defaults_unless_told_otherwise(tiny):
    edit_json(tiny / "generation_config.json", language="french")
    assert refimpl.load(tiny, "cpu").transcribe(SAMPLE, temperature=0).language == "fr"
    edit_json(tiny / "generation_config.json", suppress_tokens=[3847])  # " train"
    result = refimpl.load(tiny, "cpu").transcribe(SAMPLE, language="auto", temperature=0)
    assert result.language == "en" and 3847 not in result.segments[0].tokens and "coffee" in result.text


@pytest.mark.parametrize(
    "settings",
    [{"forced_decoder_ids": [[1, 50259], [2, 440]]}, {"language": "klingon"}, {"suppress_tokens": 5}],
)
def test_defaults_that_cannot_be_followed_are_named(tiny, settings):
    edit_json(tiny / "generation_config.json", **settings)
    with pytest.raises(CheckpointError, match=next(iter(settings))):
        refimpl.load(tiny, "cpu").transcribe(SAMPLE)


def test_another_spectrogram_is_refused_and_an_unused_preference_is_named(folder):
    edit_json(folder / "generation_config.json", repetition_penalty=1.2, no_repeat_ngram_size=0)
    with pytest.warns(UserWarning, match="does not apply its repetition_penalty$"):
        refimpl.load(folder, "numpy")
    edit_json(folder / "processor_config.json", feature_extractor={"hop_length": 320})
    with pytest.raises(CheckpointError, match="hop_length 320"):
        refimpl.load(folder, "numpy")


@pytest.mark.parametrize("name", ["config", "generation_config", "tokenizer", "adapter_config"])
def test_deeply_nested_json(folder, name):
    (folder / f"{name}.json").write_text('{"a":' + "[" * 100_000 + "]" * 100_000 + "}")
    with pytest.raises(CheckpointError, match=f"{name}.json: not valid JSON"):
        refimpl.load(folder, "numpy").transcribe(SAMPLE)


def test_enormous_texts(whisper_tiny, golden):
    for model in (whisper_tiny, refimpl.load(golden / "voxtral" / "checkpoint", "numpy")):
        assert model.tokenizer.decode(model.tokenizer.encode("a" * 300_000)) == "a" * 300_000
        with pytest.raises(InputError, match="cannot be tokenized"):
            model.tokenizer.encode(" " * 2_000_000 + "a")
