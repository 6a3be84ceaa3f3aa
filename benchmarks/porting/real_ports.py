"""Runs other people's Whispers on whisper-tiny, and prints `refimpl.compare`'s verdict on each.

    python benchmarks/porting/real_ports.py FOLDER [WORD]    # only the ports whose name has WORD

FOLDER keeps the converted models and the dumps. It needs the `bench` extra, mlx-whisper and onnx.
A port's glue is all that turns its loaded model into a dump: the body of its `dump_` function.
"""

import inspect
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch

import refimpl

sys.path.insert(0, str(Path(__file__).parents[1]))
from peers import openai_whisper

REPO = "openai/whisper-tiny"
SAMPLE = Path(__file__).parents[2] / "examples" / "sample.flac"


def load_openai(folder):
    return openai_whisper.load("tiny")


def load_openai_with_relu(folder):
    model = load_openai(folder)
    model.decoder.blocks[2].mlp[1] = torch.nn.ReLU()
    return model


def load_like_whisper_cpp(folder):
    """A simulation of its flash attention: keys padded to 1,536 with no mask, float16 K and V, tanh GELU."""
    model = load_openai(folder)
    for block in [*model.encoder.blocks, *model.decoder.blocks]:
        block.mlp[1], attention = torch.nn.GELU("tanh"), block.cross_attn or block.attn

        def padded(q, k, v, mask, right=attention.qkv_attention):
            return right(q, *(torch.nn.functional.pad(x.half().float(), (0, 0, 0, 36)) for x in (k, v)))

        attention.qkv_attention = padded
    return model


def dump_openai(model, audio, tokens):
    dump = {"audio": audio, "tokens": tokens, "mel": openai_whisper.whisper.log_mel_spectrogram(audio)}
    for name, module in list(model.named_modules())[1:]:
        module.register_forward_hook(lambda _, __, y, name=name: dump.update({name: first(y)}))
    model(dump["mel"][None], torch.tensor(tokens))
    return dump


def dump_under_own_names(model, audio, tokens):
    mel = openai_whisper.whisper.log_mel_spectrogram(audio)[None]
    encoded = model.encoder(mel)
    logits = model.decoder(torch.tensor(tokens), encoded)
    return {"audio": audio, "tokens": tokens, "mel": mel, "encoder": encoded, "output": logits}


def first(y):
    return y[0] if isinstance(y, tuple) else y


def load_mlx(folder, own_sinusoids=True):
    import mlx.core as mx
    from mlx_whisper.whisper import ModelDimensions, Whisper

    source = load_openai(folder)
    model, weights = Whisper(ModelDimensions(**vars(source.dims)), mx.float32), {}
    for name, x in source.state_dict().items():
        name = name.replace("mlp.0", "mlp1").replace("mlp.2", "mlp2")
        weights[name] = mx.array((x.swapaxes(1, 2) if x.ndim == 3 else x).numpy())
    table = weights.pop("encoder.positional_embedding")  # its converter drops this one too
    if not own_sinusoids:
        model.encoder._positional_embedding = table
    return model.load_weights([*weights.items(), ("alignment_heads", model.alignment_heads)])


def dump_mlx(model, audio, tokens):
    import mlx.core as mx
    from mlx_whisper.audio import log_mel_spectrogram

    dump = {"audio": audio, "tokens": tokens, "mel": log_mel_spectrogram(audio)}
    for name, module in filter(lambda item: item[0], model.named_modules()):  # MLX has no hooks

        def call(self, *args, name=name, kind=module.__class__, **options):
            dump[name] = np.array(first(y := kind.__call__(self, *args, **options)))
            return y

        module.__class__ = type("Hooked", (type(module),), {"__call__": call})
    model(dump["mel"][None], mx.array(tokens))
    return dump


def load_onnx(folder):
    """Exported under the names that Optimum gives a whole encoder-decoder model."""
    import onnxruntime
    from transformers import WhisperForConditionalGeneration

    class Outputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = WhisperForConditionalGeneration.from_pretrained(REPO, attn_implementation="eager")

        def forward(self, features, ids):
            y = self.model(input_features=features, decoder_input_ids=ids, use_cache=True)
            caches = y.past_key_values.self_attention_cache, y.past_key_values.cross_attention_cache
            present = [
                x for both in zip(*(c.layers for c in caches)) for c in both for x in (c.keys, c.values)
            ]
            return y.logits, *present, y.encoder_last_hidden_state

    sides = [f"{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    present = [f"present.{layer}.{side}" for layer in range(4) for side in sides]
    torch.onnx.export(
        Outputs().eval(),
        (torch.zeros(1, 80, 3000), torch.zeros(1, 17, dtype=torch.int64)),
        folder / "model.onnx",
        input_names=["input_features", "decoder_input_ids"],
        output_names=["logits", *present, "encoder_last_hidden_state"],
        dynamo=False,
    )
    return onnxruntime.InferenceSession(folder / "model.onnx")


def dump_onnx(session, audio, tokens):
    inputs = {"input_features": features(audio), "decoder_input_ids": tokens.astype("int64")}
    return inputs | {out.name: x for out, x in zip(session.get_outputs(), session.run(None, inputs))}


def features(audio):
    from faster_whisper.feature_extractor import FeatureExtractor

    return FeatureExtractor()(audio, padding=0)[None]


def load_ctranslate2(folder, compute_type="int8"):
    import ctranslate2
    from ctranslate2.converters import TransformersConverter

    if not (converted := folder / "ctranslate2").exists():
        TransformersConverter(REPO).convert(converted)
    return ctranslate2.models.Whisper(str(converted), compute_type=compute_type)


def dump_ctranslate2(model, audio, tokens):
    from ctranslate2 import StorageView

    encoded, prompt = model.encode(StorageView.from_array(mel := features(audio))), tokens[:, :4]
    plain = {"beam_size": 1, "max_length": 10, "suppress_blank": False, "suppress_tokens": []}
    (result,) = model.generate(encoded, prompt.tolist(), return_logits_vocab=True, **plain)
    logits = np.stack([np.array(step) for step in result.logits[0]])
    tokens = np.append(prompt, result.sequences_ids[0][: len(logits) - 1])
    return {"audio": audio, "tokens": tokens, "mel": mel, "encoder": np.array(encoded), "logits": logits}


PORTS = {  # how to load it, its glue, and `compare`'s options
    "openai-whisper": (load_openai, dump_openai, {}),
    "openai-whisper with a ReLU": (load_openai_with_relu, dump_openai, {}),
    "openai-whisper with a ReLU, own names": (load_openai_with_relu, dump_under_own_names, {}),
    "padded keys": (load_like_whisper_cpp, dump_under_own_names, {"rename": {"output": "logits"}}),
    "mlx-whisper": (load_mlx, dump_mlx, {}),
    "mlx-whisper with the checkpoint's sinusoids": (lambda folder: load_mlx(folder, False), dump_mlx, {}),
    "onnxruntime": (load_onnx, dump_onnx, {}),
    "CTranslate2 in float32": (lambda folder: load_ctranslate2(folder, "float32"), dump_ctranslate2, {}),
    "CTranslate2 in int8": (load_ctranslate2, dump_ctranslate2, {"precision": "int8"}),
}


def lines_of(glue):
    return sum(bool(line.strip()) and " import " not in line for line in inspect.getsourcelines(glue)[0][1:])


@torch.no_grad()
def main(folder, word=""):
    (folder := Path(folder)).mkdir(exist_ok=True)
    reference, samples = refimpl.load(REPO, "cpu"), soundfile.read(SAMPLE, dtype="float32")[0]
    audio, prompt = np.pad(samples, (0, 480_000 - len(samples))), [50258, 50259, 50359, 50363]
    tokens = np.array([prompt + reference.generate(prompt, samples, 13).tokens])
    for name, (load, glue, options) in PORTS.items():
        if word in name:
            if not (path := folder / f"{name}.npz").exists():
                np.savez(path, **glue(load(folder), audio, tokens))
            report = refimpl.compare(path, reference, **options)
            worst = max(row.error / row.noise for row in report.rows if row.ok)
            print(f"\n{name}: {lines_of(glue)} lines of glue; {sum(not row.ok for row in report.rows)} of")
            print(
                f"{len(report.rows)} tensors diverge, and the others are within {worst:.1f} times their noise"
            )
            print(str(report).partition("\n\n")[2], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
