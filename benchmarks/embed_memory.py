"""Peak memory of `embed` on the cpu backend, with random weights and random input. Linux only.

python benchmarks/embed_memory.py auristream-1b                  # an hour, all layers, 2 s bins
python benchmarks/embed_memory.py auristream-100m --blocks 1     # the same width, in far less time
python benchmarks/embed_memory.py tiny --minutes 10 --per-frame  # Whisper, written to a file
"""

import argparse
import json
import re
import tempfile
import time
import wave
from pathlib import Path

import numpy as np

from refimpl.families import load_random, published_sizes


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def write_input(folder, family, seconds):
    random = np.random.default_rng(0)
    if family == "AuriStream":
        np.save(path := folder / "tokens.npy", random.integers(8192, size=200 * seconds))
        return path
    with wave.open(str(path := folder / "noise.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        for _ in range(seconds):
            file.writeframes(random.integers(-3000, 3000, 16000, np.int16))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", choices=published_sizes())
    parser.add_argument("--blocks", type=int, help="in place of AuriStream's or Whisper's published depth")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--per-frame", action="store_true", help="write every frame to a file; do not pool")
    args = parser.parse_args()
    if args.blocks:
        published_sizes()[args.size][0].update(n_layer=args.blocks, encoder_layers=args.blocks)
    model = load_random(args.size, "cpu")
    loaded, began = resident("VmRSS"), time.process_time()
    with tempfile.TemporaryDirectory() as name:
        source, output = (
            write_input(Path(name), model.family, round(60 * args.minutes)),
            Path(name, "out.npz"),
        )
        if args.per_frame:
            model.save_embeddings(source, output, "all")
        result = output.stat().st_size if args.per_frame else model.embed(source, "all", bins=2).nbytes
    sizes = {"after loading": loaded, "peak": resident("VmHWM"), "result": result}
    report = vars(args) | {f"{name}, MB": round(size / 1e6) for name, size in sizes.items()}
    print(json.dumps(report | {"CPU seconds": round(time.process_time() - began)}))


if __name__ == "__main__":
    main()
