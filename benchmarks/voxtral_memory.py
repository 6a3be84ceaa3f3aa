"""Peak memory of Voxtral Mini on a CPU, from a full-size BF16 checkpoint of random weights.

python benchmarks/voxtral_memory.py write FOLDER    # 9.4 GB
python benchmarks/voxtral_memory.py run FOLDER      # a two-minute clip; prints JSON
"""

import argparse
import json
import resource
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import refimpl
from refimpl.backend import Ops
from refimpl.checkpoints.synthetic import RandomTensors
from refimpl.families import published_sizes

VARIANTS = Path(__file__).parent.parent / "golden" / "voxtral" / "variants.json"


def write(folder):
    """The names and shapes are transformers' for one layer at Mini's widths, repeated. A shard per layer."""
    config, parameters = published_sizes()["voxtral-mini"]
    shards = {}
    for name, shape in json.loads(VARIANTS.read_text())["mini"]["shapes"].items():
        side = config["audio_config" if name.startswith("audio") else "text_config"]
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            shape = [side["vocab_size"], shape[1]]
        for i in range(side["num_hidden_layers"] if ".0." in name else 1):
            shards.setdefault(f"model-{i:02}.safetensors", {})[name.replace(".0.", f".{i}.")] = tuple(shape)
    folder.mkdir(parents=True)
    source = RandomTensors(Ops(), int(parameters), "bfloat16")
    for file, shapes in shards.items():
        save_file({name: source.read(name, shape) for name, shape in shapes.items()}, folder / file)
    where = {name: file for file, shapes in shards.items() for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    (folder / "config.json").write_text(json.dumps(config))
    total = sum(int(np.prod(shape)) for shapes in shards.values() for shape in shapes.values())
    print(json.dumps({"tensors": len(where), "parameters": total}))


def peak_gb():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)  # Linux counts KiB


def run(folder, seconds, tokens):
    model = refimpl.load(folder, "cpu")
    loaded, start = peak_gb(), time.perf_counter()
    audio = 0.1 * np.random.default_rng(0).standard_normal(seconds * 16000, np.float32)
    prompt = [1, 3, 25, *[24] * 375 * -(-seconds // 30), 4, 34]
    model.generate(prompt, audio, tokens, stop_tokens=[])
    result = {"seconds": seconds, "tokens": tokens, "peak_gb_loading": loaded, "peak_gb": peak_gb()}
    print(json.dumps({**result, "wall_s": round(time.perf_counter() - start)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["write", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--tokens", type=int, default=4)
    args = parser.parse_args()
    write(args.folder) if args.action == "write" else run(args.folder, args.seconds, args.tokens)
