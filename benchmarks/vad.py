"""What the voice detector costs, beside transcribing the same speech without it.

python benchmarks/vad.py [--model base] [--backend auto]

It should add at most 10 % to whisper-base on a CPU, and 5 ms to a short clip on an H100.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np

import refimpl
from refimpl.audio import read
from refimpl.vad import WINDOW, load_detector


def best(run, repeats):
    """The least wall time and the least CPU time, in ms."""
    times = []
    for _ in range(repeats):
        start = np.array([time.perf_counter(), time.process_time()])
        run()
        times.append([time.perf_counter(), time.process_time()] - start)
    return 1000 * np.min(times, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="base")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()
    model = refimpl.load(args.model, args.backend)
    detector, speech = load_detector(model.ops), read(Path(__file__).parents[1] / "examples" / "sample.flac")
    print(
        "| Audio, s | Detector, ms | Its CPU time, ms | Transcription, ms | Its CPU time, ms |\n"
        + "|---" * 5
        + "|"
    )
    for shape in [(1, 48_000), (1, WINDOW), (3, WINDOW), (9, WINDOW)]:
        windows = np.resize(speech, shape)
        own = best(partial(detector, windows), 7)
        rest = best(partial(model.transcribe, windows.ravel(), language="en", vad=False), 3)
        print("|", " | ".join(f"{x:.1f}" for x in (windows.size / 16_000, *own, *rest)), "|")


if __name__ == "__main__":
    main()
