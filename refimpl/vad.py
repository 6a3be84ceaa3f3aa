"""Loads the voice detector of reference/vad.py, and runs it beside a model."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from .backend import Ops
from .checkpoints.hub import fetch
from .errors import CheckpointError
from .reference import vad
from .reference.arrays import Array
from .reference.weights import LayerNorm, Linear

REPO, REVISION = "onnx-community/pyannote-segmentation-3.0", "733a93b6473d019a773298e08cefa686894b1854"
WINDOW = 160_000  # samples: the 10 s that it was trained on
# The export numbers these tensors in place of naming them. An LSTM's are its bias, input and recurrence.
LSTMS, LINEARS = (783, 826, 869, 912), {"linear.0": 915, "linear.1": 916, "classifier": 917}


def read_onnx(path: Path) -> dict[str, Array]:
    """The float32 tensors stored in an ONNX file. Its graph and any paths to external data are ignored."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    def fields(message: bytes) -> defaultdict[int, list[Any]]:
        found = defaultdict[int, list[Any]](list)
        for field in UnknownFieldSet(Empty.FromString(message)):
            found[field.field_number].append(field.data)
        return found

    graph, initializer, dims, data_type, name, raw_data = 7, 5, 1, 2, 8, 9  # field numbers in onnx.proto
    float32 = 1
    try:
        return {
            t[name][0].decode(): np.frombuffer(t[raw_data][0], "<f4").reshape(t[dims])
            for t in map(fields, fields(fields(path.read_bytes())[graph][0])[initializer])
            if t[data_type] == [float32]
        }
    except (DecodeError, IndexError, ValueError) as error:
        raise CheckpointError(f"{path}: the file is damaged; delete it to download it again") from error


def read_weights(ops: Ops, path: Path) -> vad.Segmentation:
    stored = read_onnx(path)

    def put(x: Array) -> Array:
        return ops.asarray(x.copy())

    def norm(name: str) -> LayerNorm:
        return LayerNorm(put(stored[f"{name}.weight"]), put(stored[f"{name}.bias"]), name=name)

    def conv(n: int) -> vad.ConvBlock:
        name = f"sincnet.conv1d.{n}"
        weight = stored[f"{name}.weight" if n else "/sincnet/conv1d.0/Concat_2_output_0"]  # [out, in, taps]
        weight, bias = weight.swapaxes(1, 2).reshape(len(weight), -1), stored.get(f"{name}.bias")
        linear = Linear(put(weight), None if bias is None else put(bias), name=name)
        return vad.ConvBlock(linear, norm(f"sincnet.norm1d.{n}"))

    def lstm(number: int) -> vad.BiLSTM:
        biases, weight, recurrent = (stored[f"onnx::LSTM_{number + i}"] for i in range(3))
        bias = biases.reshape(2, 2, -1).sum(axis=1).ravel()
        return vad.BiLSTM(Linear(put(np.concatenate(weight)), put(bias), name="lstm"), put(recurrent))

    *linears, classifier = (
        Linear(put(stored[f"onnx::MatMul_{number}"].T), put(stored[f"{name}.bias"]), name=name)
        for name, number in LINEARS.items()
    )
    convs, lstms = (conv(1), conv(2)), tuple(map(lstm, LSTMS))
    return vad.Segmentation(norm("sincnet.wav_norm1d"), conv(0), convs, lstms, tuple(linears), classifier)


class VoiceDetector:
    """It shares a model's device and lock, but computes in float32 whatever the model's type."""

    def __init__(self, ops: Ops, path: Path) -> None:
        self.active, self.ops = ops.active, ops.for_vad()
        with self.active():
            self.weights = read_weights(self.ops, path)

    def __call__(self, windows: Array) -> Array:  # [B,N] -> [B,T,7]
        """Each frame's class probabilities. A window shorter than a frame is padded to give one."""
        windows = np.pad(windows, ((0, 0), (0, max(vad.FRAME_LENGTH - windows.shape[1], 0))))
        with self.active():
            return self.ops.to_numpy(self.probabilities(self.ops.asarray(windows.astype(np.float32))))

    def probabilities(self, samples: Array) -> Array:
        """The same on the backend's arrays, inside `active`."""
        ops, w = self.ops, self.weights
        step = 24 if ops.on_gpu else 1  # a GPU gains from fewer launches, and a CPU from its caches
        features = [vad.sincnet(ops, w, samples[i : i + step]) for i in range(0, len(samples), step)]
        return ops.xp.exp(vad.classify(ops, w, ops.xp.concat(features)))


def load_detector(ops: Ops, cache: str | None = None) -> VoiceDetector | None:
    """None, with a warning, if the weights are neither cached nor within reach."""
    try:
        path = fetch(REPO, "onnx/model.onnx", cache, REVISION)
    except CheckpointError as error:
        warnings.warn(f"going on without the voice detector, as with vad=False: {error}", stacklevel=2)
        return None
    return VoiceDetector(ops, path)
