"""What dtype="int8" costs a trained Llama in perplexity, against float32. Prints JSON.

    python benchmarks/int8_perplexity.py BOOK.txt [--backend cpu]

It scores evenly spaced windows of the text. It needs the `tokenizers` package (the `bench` extra has it).
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import refimpl
from refimpl.reference.ops import log_softmax


def perplexity(model, windows):
    losses = [-log_softmax(np, model.logits(ids[:-1]))[np.arange(len(ids) - 1), ids[1:]] for ids in windows]
    return math.exp(np.mean(losses, dtype=np.float64))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="cpu", help="of the int8 run; float32 always runs on the CPU")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()

    exact = refimpl.load(args.model, "cpu", "float32")
    tokenizer = Tokenizer.from_file(str(exact.folder / "tokenizer.json"))
    ids = np.array(tokenizer.encode(args.text.read_text("utf-8")).ids)
    # The two ends are left out: they hold a book's front and back matter.
    starts = np.linspace(0, len(ids) - args.length - 1, args.windows + 2).astype(int)[1:-1]
    windows = [ids[start : start + args.length + 1] for start in starts]
    wide, narrow = (
        perplexity(exact, windows),
        perplexity(refimpl.load(args.model, args.backend, "int8"), windows),
    )
    result = {"tokens": args.windows * args.length, "float32": round(wide, 3), "int8": round(narrow, 3)}
    print(json.dumps({**result, "worse_percent": round(100 * (narrow / wide - 1), 2)}))


if __name__ == "__main__":
    main()
