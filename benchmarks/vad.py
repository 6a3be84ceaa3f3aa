"""What the voice detector costs, beside transcribing a short clip without it.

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
    runs = {
        f"Detector, {count} x {length // 16_000} s": partial(detector, np.resize(speech, (count, length)))
        for count, length in [(1, 48_000), (1, WINDOW), (3, WINDOW), (9, WINDOW)]
    }
    runs["Transcription, 9 s in one window"] = partial(model.transcribe, speech, language="en", vad=False)
    print("| Work | Time, ms | CPU time, ms |\n|---|---|---|")
    for name, run in runs.items():
        print("| {} | {:.1f} | {:.1f} |".format(name, *best(run, 5)))


if __name__ == "__main__":
    main()
