"""The voice detector's goldens, from onnxruntime: `python golden/vad/generate.py`.

random.onnx holds narrow random tensors under the names in pyannote's export, and no graph.
expected.safetensors holds the log-probabilities that pyannote's graph gives with them and with its own.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import soundfile
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

HERE = Path(__file__).parent
REPO, REVISION = "onnx-community/pyannote-segmentation-3.0", "733a93b6473d019a773298e08cefa686894b1854"
CELLS = 16
NARROWER = {80: 12, 60: 10, 128: CELLS, 256: 2 * CELLS, 512: 4 * CELLS, 1024: 8 * CELLS}


def randomise(model, rng):
    for tensor in model.graph.initializer:
        old = numpy_helper.to_array(tensor)
        if old.dtype == np.float32:
            shape = [NARROWER.get(size, size) for size in old.shape]
            is_gain = "norm" in tensor.name and tensor.name.endswith("weight")
            new = rng.normal(is_gain, 0.3, shape).astype(np.float32)
        else:
            new = np.where(old == 128, CELLS, old)  # the width of the LSTMs' initial state
        tensor.CopyFrom(numpy_helper.from_array(new, tensor.name))
    for attribute in (a for node in model.graph.node for a in node.attribute if a.name == "hidden_size"):
        attribute.i = CELLS
    del model.graph.value_info[:]


def run(model, windows):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"input_values": windows[:, None]})[0]


def main():
    model, rng = (
        onnx.load(hf_hub_download(REPO, "onnx/model.onnx", revision=REVISION)),
        np.random.default_rng(0),
    )
    sample = soundfile.read(HERE.parents[1] / "examples" / "sample.flac", dtype="float32")[0]
    tensors = {
        "real.window": run(model, np.pad(sample, (160_000 - len(sample), 0))[None]),
        "real.short": run(model, sample[:48_000].reshape(2, -1)),
    }
    randomise(model, rng)
    tensors["samples"] = (rng.normal(0.1, 1, (2, 4000)) * rng.random((2, 40)).repeat(100, 1)).astype("f")
    for length in (4000, 1800, 1261):
        tensors[f"random.{length}"] = run(model, tensors["samples"][:, :length])
    weights = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    onnx.save(helper.make_model(helper.make_graph([], "weights", [], [], weights)), HERE / "random.onnx")
    save_file(tensors, HERE / "expected.safetensors", {"onnxruntime": onnxruntime.__version__})


if __name__ == "__main__":
    main()
