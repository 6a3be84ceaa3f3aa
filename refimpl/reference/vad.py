"""Voice activity detection (VAD) with pyannote's segmentation 3.0: SincNet, then bidirectional LSTMs.

    samples [B,N] at 16 kHz -> sincnet -> [B,T,60] -> classify -> [B,T,7] log-probabilities

Class 0 is silence, 1 to 3 are one speaker, and 4 to 6 are pairs of them. Speakers are numbered afresh in
each window. The model was trained on 10 s, and takes any window that holds a frame.
"""

from typing import NamedTuple

from .arrays import Array, ArrayModule
from .ops import ArrayOps, log_softmax
from .weights import LayerNorm, Linear

SINC_STRIDE, POOL = 10, 3
FRAME_STEP = SINC_STRIDE * POOL**3  # 270 samples
FRAME_LENGTH = 991  # the convolutions of frame t read this many samples, from t * FRAME_STEP


class ConvBlock(NamedTuple):
    conv: Linear  # [out, taps * in]
    norm: LayerNorm  # an instance norm, which has the same weights


class BiLSTM(NamedTuple):
    """C cells in each direction, forward first. Gates are in ONNX's order, i o f g; torch's is i f g o."""

    input: Linear  # [2 * 4C, in], with the sum of the input and recurrent biases
    recurrent: Array  # [2, 4C, C]


class Segmentation(NamedTuple):
    waveform_norm: LayerNorm
    sinc: ConvBlock  # the band-pass filters, already computed from their learned cut-offs
    convs: tuple[ConvBlock, ...]
    lstms: tuple[BiLSTM, ...]
    linears: tuple[Linear, ...]
    classifier: Linear


def leaky_relu(xp: ArrayModule, x: Array) -> Array:
    return xp.maximum(x, 0.01 * x)


def max_pool(xp: ArrayModule, x: Array) -> Array:  # [B,T,D] -> [B,T/3,D]
    end = x.shape[1] // POOL * POOL
    return xp.maximum(xp.maximum(x[:, 0:end:POOL, :], x[:, 1:end:POOL, :]), x[:, 2:end:POOL, :])


def sincnet(ops: ArrayOps, w: Segmentation, samples: Array) -> Array:  # [B,N] -> [B,T,60]
    xp = ops.xp
    x = ops.instance_norm(samples[:, :, None], w.waveform_norm)
    x = xp.abs(ops.valid_conv1d(x, w.sinc.conv, SINC_STRIDE))
    x = leaky_relu(xp, ops.instance_norm(max_pool(xp, x), w.sinc.norm))
    for conv, norm in w.convs:
        x = leaky_relu(xp, ops.instance_norm(max_pool(xp, ops.valid_conv1d(x, conv)), norm))
    return x


def classify(ops: ArrayOps, w: Segmentation, x: Array) -> Array:  # [B,T,60] -> [B,T,7]
    for layer in w.lstms:
        x = ops.bilstm(ops.linear(x, layer.input), layer.recurrent)
    for linear in w.linears:
        x = leaky_relu(ops.xp, ops.linear(x, linear))
    return log_softmax(ops.xp, ops.linear(x, w.classifier))
