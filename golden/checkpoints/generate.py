"""Makes LoRA adapters for the tiny checkpoints, and the results of transformers and peft for fine-tunes.

python golden/checkpoints/generate.py
"""

import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import soundfile
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
WHISPER, VOXTRAL = (HERE.parent / family / "checkpoint" for family in ("whisper", "voxtral"))
VERSIONS = json.dumps({name: version(name) for name in ("peft", "torch", "transformers")})
IDS, TABLE = torch.tensor([[1, 50, 60, 399]]), "model.decoder.embed_tokens.weight"
AUDIO = load_file(HERE.parent / "whisper" / "random.safetensors")["audio"].numpy()
RESIZED = ("resized", "saved")
ADAPTERS = {
    "patterns": {
        "target_modules": ["k_proj", "v_proj", "fc1", "conv2", "embed_tokens"],
        "rank_pattern": {"fc1": 1, r"decoder\.layers\.0\..*v_proj": 3},
        "alpha_pattern": {"encoder_attn.k_proj": 9},
        "use_rslora": True,
        "modules_to_save": ["final_layer_norm"],
    },
    "head": {"target_modules": ["proj_out", "q_proj"], "bias": "lora_only"},
    "resized": {"target_modules": ["embed_tokens"]},
    "saved": {"target_modules": ["fc2"], "modules_to_save": ["embed_tokens"]},
    "voxtral": {"target_modules": ["q_proj", "up_proj", "lm_head"], "alpha_pattern": {"lm_head": 1}},
}


def open_model(folder, kind=transformers.WhisperForConditionalGeneration):
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


def logits(model):
    if model.config.model_type == "voxtral":
        return model(input_ids=IDS).logits[0]
    features = transformers.WhisperFeatureExtractor()(AUDIO, sampling_rate=16000, return_tensors="pt")
    return model(input_features=features.input_features, decoder_input_ids=IDS).logits[0]


def adapter(name, settings):
    """Saves a random adapter in float16, and runs it unmerged, as loaded again from its files."""

    def base():
        if name == "voxtral":
            return open_model(VOXTRAL, transformers.VoxtralForConditionalGeneration)
        model = open_model(WHISPER)
        model.resize_token_embeddings(403 if name in RESIZED else None)
        return model

    model = get_peft_model(base(), LoraConfig(r=2, lora_alpha=3, **settings))
    for value in model.parameters():
        if value.requires_grad:
            value += 0.1 * torch.randn_like(value)
    model.peft_config["default"].base_model_name_or_path = "someone/model"
    model.half().save_pretrained(HERE / name, save_embedding_layers=name in RESIZED)
    (HERE / name / "README.md").unlink()
    model = PeftModel.from_pretrained(base(), HERE / name).eval()
    if name == "patterns":  # transformers asks for the stride, which peft's wrapper hides
        model.get_encoder().conv2.stride = (2,)
    return logits(model)


def edited(change=lambda tensors: tensors, **config):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(WHISPER, folder, dirs_exist_ok=True)
        tensors = change(load_file(WHISPER / "model.safetensors"))
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
        config = json.loads((WHISPER / "config.json").read_text()) | config
        Path(folder, "config.json").write_text(json.dumps(config))
        return logits(open_model(folder))


def fine_tunes_of_tiny():
    """Greedy tokens with an added token that outbids " the", and with defaults in generation_config.json."""
    model = open_model("openai/whisper-tiny")
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    samples, rate = soundfile.read(HERE.parents[1] / "examples" / "sample.flac", dtype="float32")
    features = processor(samples, sampling_rate=rate, return_tensors="pt").input_features

    def run():
        tokens = model.generate(features, return_dict_in_generate=True, max_new_tokens=60).sequences[0]
        return {"tokens": tokens.tolist(), "text": processor.decode(tokens, skip_special_tokens=True)}

    found = {"plain": run()}
    model.generation_config.forced_decoder_ids = [[1, 50261], [2, 50358], [3, 50363]]
    found["forced"] = run()
    model.generation_config.language = "french"
    found["language"] = run()
    model = open_model("openai/whisper-tiny")
    processor.tokenizer.add_tokens([" THE"])
    table = model.resize_token_embeddings(len(processor.tokenizer)).weight
    table[-1] = table[264] + 0.05 * (table[264] - table.mean(0))
    found["added"] = run() | {"encoded": processor.tokenizer.encode("In THE end", add_special_tokens=False)}
    return found


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    found = {name: adapter(name, settings) for name, settings in ADAPTERS.items()}
    found["another head"] = edited(lambda all: all | {"proj_out.weight": all[TABLE].flip(0)})
    found["only the head"] = edited(lambda all: {"proj_out.weight": all.pop(TABLE)} | all)
    found["scale_embedding"] = edited(scale_embedding=True)
    save_file(found, HERE / "logits.safetensors", {"versions": VERSIONS})
    tokens = fine_tunes_of_tiny() | {"versions": json.loads(VERSIONS)}
    (HERE / "tokens.json").write_text(json.dumps(tokens) + "\n")
