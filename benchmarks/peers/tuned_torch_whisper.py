"""Whisper as an expert would run it in PyTorch, for benchmarks/gpu.py. transformers is held back by its host.

    python tuned_torch_whisper.py SIZE BATCH TOKENS...

The work is `refimpl bench`'s, in float16. Layers go through torch.compile, the encoder uses cuDNN's
attention, and the encoder pass and the decode step replay as CUDA graphs. It chooses tokens with a mask and
one timestamp rule, which is a little less than ours. It compiles, prints "ready", waits for a line, and then
prints the seconds for each number of tokens. Without a GPU it runs in float32, to check the script.
"""

import json
import sys

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from refimpl.bench import median_seconds
from refimpl.families import published_sizes

torch._inductor.config.coordinate_descent_tuning = True
CONFIG, B, COUNTS = published_sizes()[sys.argv[1]][0], int(sys.argv[2]), list(map(int, sys.argv[3:]))
D, H, V, M = (CONFIG[key] for key in ("d_model", "decoder_attention_heads", "vocab_size", "num_mel_bins"))
CACHE, FIRST_TIMESTAMP = -(-(max(COUNTS) + 3) // 128) * 128, V - 1501
GPU = torch.cuda.is_available()
HALF = torch.float16 if GPU else torch.float32
torch.set_default_device("cuda" if GPU else "cpu")
torch.set_grad_enabled(False)


def rand(*shape):
    return (0.02 * torch.randn(*shape)).to(HALF)


def linear(outputs, inputs):
    return rand(outputs, inputs), rand(outputs)


def norm():
    return 1 + rand(D), rand(D)


def layer():
    return [*norm(), *linear(3 * D, D), *linear(D, D), *norm(), *linear(4 * D, D), *linear(D, 4 * D)]


def heads(x, parts):
    return x.view(*x.shape[:2], parts, H, 64).permute(2, 0, 3, 1, 4)


def merge(y):
    return y.transpose(1, 2).flatten(2)


def mlp(x, w):
    return x + F.linear(F.gelu(F.linear(F.layer_norm(x, (D,), *w[6:8]), *w[8:10])), *w[10:12])


@torch.compile(dynamic=False)
def encoder_layer(x, w):
    q, k, v = heads(F.linear(F.layer_norm(x, (D,), *w[0:2]), *w[2:4]), 3)
    return mlp(x + F.linear(merge(F.scaled_dot_product_attention(q, k, v)), *w[4:6]), w)


def one_query(q, k, v, visible):
    scores = ((q.float() * k.float()).sum(-1) * 0.125).masked_fill(visible.logical_not(), -torch.inf)
    return (scores.softmax(-1)[..., None] * v.float()).sum(-2, keepdim=True).to(HALF)


@torch.compile(dynamic=False)
def decoder_layer(x, w, c, keys, values, kv, pos):
    q, k, v = heads(F.linear(F.layer_norm(x, (D,), *w[0:2]), *w[2:4]), 3)
    keys.index_copy_(2, pos, k)
    values.index_copy_(2, pos, v)
    x = x + F.linear(merge(one_query(q, keys, values, torch.le(slots, pos))), *w[4:6])
    q = heads(F.linear(F.layer_norm(x, (D,), *c[0:2]), *c[2:4]), 1)[0]
    return mlp(x + F.linear(merge(F.scaled_dot_product_attention(q, kv[0], kv[1])), *c[4:6]), w)


@torch.compile(dynamic=False)
def choose(x, last_norm, table, suppress):
    logp = (F.linear(F.layer_norm(x[:, 0], (D,), *last_norm), table).float() + suppress).log_softmax(-1)
    timestamp = logp[:, FIRST_TIMESTAMP:].logsumexp(-1) > logp[:, :FIRST_TIMESTAMP].amax(-1)
    return logp.masked_fill(timestamp[:, None] & is_text, -torch.inf).argmax(-1)


encoder, decoder = ([layer() for _ in range(CONFIG[f"{side}_layers"])] for side in ("encoder", "decoder"))
cross = [[*norm(), *linear(D, D), *linear(D, D), *linear(2 * D, D)] for _ in decoder]
conv1, conv2, sinusoids = (rand(D, M, 3), rand(D)), (rand(D, D, 3), rand(D)), rand(1500, D)
table, positions, last_norms = rand(V, D), rand(448, D), (norm(), norm())
filters, hann, suppress = torch.rand(M, 201), torch.hann_window(400), torch.zeros(V)
samples, host = torch.zeros(B, 480000), 0.1 * torch.randn(B, 480000, device="cpu")
cross_kv = [rand(2, B, H, 1500, 64) for _ in decoder]
caches = [(rand(B, H, CACHE, 64), rand(B, H, CACHE, 64)) for _ in decoder]
token, pos, output_ids = (torch.zeros(shape, dtype=torch.long) for shape in (B, 1, (B, CACHE)))
slots, is_text = torch.arange(CACHE), torch.arange(V) < FIRST_TIMESTAMP
torch.set_default_device(None)  # the compiler cannot trace through it


def encode():
    power = torch.stft(samples, 400, 160, window=hann, return_complex=True)[..., :-1].abs() ** 2
    log = (filters @ power).clamp(min=1e-10).log10()
    mel = ((torch.maximum(log, log.amax((1, 2), keepdim=True) - 8) + 4) / 4).to(HALF)
    x = F.gelu(F.conv1d(F.gelu(F.conv1d(mel, *conv1, padding=1)), *conv2, stride=2, padding=1))
    x = x.transpose(1, 2).contiguous() + sinusoids
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if GPU else SDPBackend.FLASH_ATTENTION):
        for w in encoder:
            x = encoder_layer(x, w)
    x = F.layer_norm(x, (D,), *last_norms[0])
    for kv, c in zip(cross_kv, cross):
        kv.copy_(heads(F.linear(x, *c[6:8]), 2))
    pos.fill_(2)  # the prompt's three tokens cost one step, as a prefill does


def step():
    x = (table[token] + positions[pos])[:, None]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for w, c, (keys, values), kv in zip(decoder, cross, caches, cross_kv):
            x = decoder_layer(x, w, c[:6], keys, values, kv, pos)
    token.copy_(choose(x, last_norms[1], table, suppress))
    output_ids.index_copy_(1, pos, token[:, None])
    pos.add_(1)


def captured(function):
    for _ in range(2):
        function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph.replay


def transcribe(tokens):
    samples.copy_(host)
    encode()
    for _ in range(tokens):
        step()
    output_ids.tolist()


if GPU:
    encode, step = captured(encode), captured(step)
    torch.cuda.empty_cache()
print("ready", flush=True)
sys.stdin.readline()
print(json.dumps({"tuned": {count: median_seconds(lambda n=count: transcribe(n), 3) for count in COUNTS}}))
