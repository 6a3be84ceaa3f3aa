"""Runs the upstream torch models on the tiny models of `refimpl vectors`, and prints their errors.

python benchmarks/porting/upstream_vectors.py VECTORS AUTHORS    # AUTHORS: the AuriStream authors' code
"""

import json
import sys
from pathlib import Path

from safetensors.numpy import load_file
from torch_ports import Upstream


def main(vectors, authors):
    worst = 0
    for case in json.loads((vectors / "manifest.json").read_text())["cases"]:
        for precision in ("float32", "float16", "bfloat16") if "model" in case else ():
            stored = load_file(vectors / case["file"])
            port = Upstream(case["model"], vectors / case["checkpoint"], precision, authors)
            port.audio, port.tokens = stored.get("audio"), stored["tokens"].astype("int64")
            dump = {f"expected.{name}": x.float().numpy() for name, x in port.dump().items()}
            shares = [
                abs(dump[name] - stored[name]).max() / allowed[precision]
                for name, allowed in case["outputs"].items()
                if name in dump
            ]
            print(f"{case['model']}, {precision}: {len(shares)} outputs, within {max(shares):.2f} tolerances")
            worst = max(worst, *shares)
    return int(worst > 1)


if __name__ == "__main__":
    sys.exit(main(*(Path(name).resolve() for name in sys.argv[1:])))
