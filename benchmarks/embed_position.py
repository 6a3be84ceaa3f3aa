"""How much of the variance of binned embeddings is explained by a bin's position in the 30 s window.

python benchmarks/embed_position.py ../shared/speech/librispeech/*.flac   # joined in the order given
"""

import argparse
import time

import numpy as np

import refimpl
from refimpl.audio import read

BIN, PLACES = 2, 15  # seconds, and bins in 30 s


def explained(bins):  # [windows, PLACES, D]
    """The R^2 of predicting each bin by the mean of all the bins at its position."""
    return 1 - ((bins - bins.mean(axis=0)) ** 2).sum() / ((bins - bins.mean(axis=(0, 1))) ** 2).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("audio", nargs="+")
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--window", type=float, default=16)
    args = parser.parse_args()
    model, audio = refimpl.load(args.model), np.concatenate([read(path) for path in args.audio])
    windows = len(audio) // 480_000
    print(f"{windows * 30} s; by chance, position explains {(PLACES - 1) / (windows * PLACES - 1):.1%}")
    for options in ({}, {"window": args.window, "hop": BIN}):
        began = time.process_time()
        bins = model.embed(audio[: windows * 480_000], bins=BIN, **options).reshape(windows, PLACES, -1)
        print(f"{options or 'default'}: {explained(bins):.1%}, in {time.process_time() - began:.0f} CPU s")


if __name__ == "__main__":
    main()
