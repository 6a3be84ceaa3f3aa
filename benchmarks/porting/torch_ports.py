"""The upstream torch models as a port: run with forward hooks, and with a mistake planted if asked."""

import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from transformers.audio_utils import mel_filter_bank
from transformers.models.llama import modeling_llama

SAMPLE = Path(__file__).parents[2] / "examples" / "sample.flac"


class Upstream:
    """`seed` varies the clip and the tokens. `cast` converts with `.to(dtype)`, which rounds buffers too."""

    def __init__(self, family, folder, precision, authors=None, seed=0, attention="sdpa", cast=False):
        self.family, self.folder, self.dtype = family, folder, getattr(torch, precision)
        if family == "auristream":
            sys.path.insert(0, str(authors.parent))
            self.code = import_module(f"{authors.name}.modeling_auristream")
            self.model = self.code.AuriStreamModel(self.code.AuriStreamConfig.from_pretrained(folder))
            stored = load_file(Path(folder) / "model.safetensors")
            self.model.load_state_dict(dict(self.model.named_buffers()) | stored)
            if not cast and precision != "float32":  # otherwise its float32 angles and 16-bit values clash
                self.model.forward = torch.autocast("cpu", self.dtype)(self.model.forward)
        else:
            kind = getattr(transformers, f"{family.title()}ForConditionalGeneration")
            dtype = torch.float32 if cast else self.dtype
            self.model = kind.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
        self.model = (self.model.to(self.dtype) if cast else self.model).eval()
        self.extractor = transformers.WhisperFeatureExtractor(feature_size=128 if family == "voxtral" else 80)
        self.patches, self.numpy_mel = [], seed % 2 == 1
        random = np.random.default_rng(seed)
        self.audio = soundfile.read(SAMPLE, dtype="float32")[0][seed * 5003 % 100_000 :] * 0.7 ** (seed % 7)
        self.tokens = random.integers(
            30, 64, [24, 1, 4, 60, 9][seed % 5] * (5 if family == "auristream" else 1)
        )
        if family == "voxtral":
            self.tokens = np.array([1, 3, 25, *[24] * 375, 4, *self.tokens])
        elif family == "whisper" and self.model.config.vocab_size > 50_000:
            self.tokens = np.array([50258, 50259, 50359, 50363, *random.integers(200, 5000, 60)])[
                : len(self.tokens)
            ]

    def __getitem__(self, name):
        return self.model.get_submodule(name)

    def mel(self):  # -> [chunks, bins, 3000]
        samples = np.pad(self.audio, (0, -len(self.audio) % 480_000))[None]
        make = (
            self.extractor._np_extract_fbank_features
            if self.numpy_mel
            else self.extractor._torch_extract_fbank_features
        )
        mel = torch.tensor(make(samples, "cpu"))[0].float()
        return mel.reshape(len(mel), -1, 3000).transpose(0, 1)

    @torch.no_grad()
    def dump(self):
        """The inputs, and the output of every module that gives a tensor."""
        found, tokens = {"tokens": torch.tensor(self.tokens)}, torch.tensor(self.tokens)[None]

        def keep(name, y):
            y = y if torch.is_tensor(y) else y[0]
            if torch.is_tensor(y):
                found[name] = y.clone().contiguous()

        with ExitStack() as stack:
            for name, module in list(self.model.named_modules())[1:]:
                stack.enter_context(module.register_forward_hook(lambda _, __, y, name=name: keep(name, y)))
            if self.family == "auristream":
                self.model(tokens)
                return found
            with ExitStack() as front:
                for patch in self.patches:
                    front.enter_context(patch)
                mel = self.mel()
            ids = {"decoder_input_ids" if self.family == "whisper" else "input_ids": tokens}
            self.model(input_features=mel.to(self.dtype), **ids, use_cache=False)
        return found | {"audio": torch.tensor(self.audio), "mel": mel.contiguous()}


def inside(module, patch):
    """Applies a patch while the module runs."""
    module.forward = patch(module.forward)


@contextmanager
def wrapped(owner, name, wrong):
    """`wrong` takes the right function, then its arguments."""
    right = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **options: wrong(right, *args, **options)):
        yield


def attention(wrong):
    return lambda port, site: inside(port[site], wrapped(F, "scaled_dot_product_attention", wrong))


def scaled(power):
    return attention(lambda right, q, k, v, **options: right(q * q.shape[-1] ** power, k, v, **options))


def tiled(right, q, k, v, **options):
    heads = torch.arange(q.shape[1]) % 2 * (k.shape[1] // 2)  # of two key heads, repeated or not
    return right(q, k[:, heads], v[:, heads], **options)


def rotation(pairs=False, sign=1, base=None, offset=0):
    """The offset is the queries' alone: shifting the keys as well would change no module's output."""

    def plant(port, site):
        llama, calls = port.family == "voxtral", []
        inv_freq = port["model.language_model.rotary_emb" if llama else f"{site}.rotary"].inv_freq.float()
        inv_freq = inv_freq if base is None else base ** -(torch.arange(len(inv_freq)) / len(inv_freq))
        order = torch.arange(2 * len(inv_freq))
        order = order.view(-1, 2).T.flatten() if pairs else order

        def turn(right, x, shift):
            angle = sign * (torch.arange(len(port.tokens)) + shift)[:, None] * inv_freq
            angle = angle.repeat(1, 2)[None] if llama else angle[None, :, None]
            x, tables = x[..., order], (angle.cos().to(x.dtype), angle.sin().to(x.dtype))
            return (right(x, x, *tables)[0] if llama else right(x, *tables))[..., order.argsort()]

        def both(right, q, k, *_):
            return turn(right, q, offset), turn(right, k, 0)

        def each(right, x, *_):  # queries come first
            calls.append(None)
            return turn(right, x, offset * (len(calls) % 2))

        patch = (
            (modeling_llama, "apply_rotary_pos_emb", both) if llama else (port.code, "apply_rotary_emb", each)
        )
        inside(port[site], wrapped(*patch))

    return plant


def forward(wrong):
    """`wrong` takes the module and its input."""
    return lambda port, site: setattr(port[site], "forward", lambda x, module=port[site]: wrong(module, x))


def eps_of(norm):
    return getattr(norm, "variance_epsilon", None) or norm.eps


def other_epsilon(port, site):
    """The usual slip: 1e-5 for 1e-6, or the reverse."""
    port[site].eps = port[site].variance_epsilon = 1e-5 if eps_of(port[site]) == 1e-6 else 1e-6


def transpose(port, site):
    weight = port[site].weight
    weight.data = weight.data.T.reshape(weight.shape).contiguous()


def narrow_norm(norm, x):
    """Squares in float16."""
    x, bias = x.half(), getattr(norm, "bias", None)
    x = x if bias is None else x - x.mean(-1, keepdim=True)
    return x / ((x * x).mean(-1, keepdim=True) + eps_of(norm)).sqrt() * norm.weight + (
        0 if bias is None else bias
    )


def front(owner, name, wrong):
    return lambda port, _: port.patches.append(wrapped(owner, name, wrong))


def htk(port, _):
    bins = port.extractor.feature_size
    port.extractor.mel_filters = mel_filter_bank(201, bins, 0.0, 8000.0, 16000, "slaney", "htk")


def by_chunk(port, site):
    """A loud chunk and then a quiet one, each with a mel of its own."""
    gain = {"quiet": 0.003, "softer": 0.3}[site]
    chunks = [np.pad(port.audio, (0, 480_000 - len(port.audio))), gain * port.audio]
    port.audio, port.tokens = np.concatenate(chunks), np.insert(port.tokens, 3, [24] * 375)
    port.mel = lambda: port.extractor(chunks, sampling_rate=16000, return_tensors="pt").input_features


PLANTS = {
    "tanh GELU": forward(lambda _, x: F.gelu(x, approximate="tanh")),
    "missing attention scale": scaled(0.5),
    "doubled attention scale": scaled(-0.5),
    "missing bias": lambda port, site: port[site].bias.data.zero_(),
    "transposed weight": transpose,
    "wrong epsilon": other_epsilon,
    "LayerNorm for RMSNorm": forward(lambda m, x: F.layer_norm(x, m.weight.shape, m.weight, None, eps_of(m))),
    "RoPE pairing": rotation(pairs=True),
    "RoPE sign": rotation(sign=-1),
    "RoPE base": rotation(base=1e6),
    "RoPE offset": rotation(offset=1),
    "missing causal mask": attention(
        lambda right, *qkv, **options: right(*qkv, **options | {"is_causal": False, "attn_mask": None})
    ),
    "wrong key-head grouping": attention(tiled),
    "swapped gate and up": forward(lambda m, x: m.down_proj(m.act_fn(m.up_proj(x)) * m.gate_proj(x))),
    "uncentred frames": front(
        torch,
        "stft",
        lambda right, x, *args, **options: right(F.pad(x, (0, 400)), *args, center=False, **options),
    ),
    "symmetric window": front(torch, "hann_window", lambda right, n, **_: right(n, periodic=False)),
    "HTK mel scale": htk,
    "per-chunk mel floor": by_chunk,
    "fp16 overflow": forward(narrow_norm),
}
