"""The whole job on a GPU: `transcribe` with default options on real speech, with reading and retries.

    python benchmarks/gpu_jobs.py LIBRISPEECH PACKED [--sizes turbo large-v3] [--dtype fp8]

LIBRISPEECH holds 16 kHz utterances and manifest.tsv. They are joined for the long file, and shuffled and
repeated for the hour. PACKED is from stand_in.py. Each row is run twice, and the second run is timed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import soundfile
import stand_in
from reading import bare, encode
from scipy.signal import resample_poly
from whisper_parity import long_file

import refimpl

RATE = 16000


def seconds(work):
    work()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Inputs:
    """`scale` shrinks the lengths and the counts, to try the script on a CPU."""

    def __init__(self, speech, folder, scale):
        paths, random = sorted(speech.glob("*.flac")), np.random.default_rng(0)
        utterances, length = (
            [soundfile.read(path, dtype="float32")[0] for path in paths],
            int(3600 * RATE * scale),
        )
        rounds = length // sum(map(len, utterances)) + 1
        order = np.concatenate([random.permutation(len(paths)) for _ in range(rounds)])
        self.hour = np.concatenate([utterances[i] for i in order])[:length]
        self.long = long_file(speech)[0][:length]
        self.clip, self.files = self.long[: 11 * RATE], list(islice(cycle(paths), round(400 * scale)))
        self.wav, self.mp3 = folder / "clip.wav", folder / "hour.mp3"
        soundfile.write(self.wav, self.clip, RATE)
        if not self.mp3.exists():
            stereo = resample_poly(self.hour, 441, 160)[:, None].repeat(2, axis=1)
            self.mp3.write_bytes(encode("mp3", stereo, 44100))


def jobs(model, inputs, command, with_files):
    def many(paths):
        for result in model.transcribe_many(paths):
            if isinstance(result, Exception):
                raise result

    hour = f"{len(inputs.hour) / RATE:.0f} s"
    yield f"{hour} as an array", lambda: model.transcribe(inputs.hour)
    yield "with word times", lambda: model.transcribe(inputs.hour, word_timestamps=True)
    yield "with 5 beams", lambda: model.transcribe(inputs.hour, beam_size=5)
    yield f"{len(inputs.long) / RATE:.0f} s as an array", lambda: model.transcribe(inputs.long)
    if with_files:
        yield f"{hour} of MP3", lambda: model.transcribe(inputs.mp3)
        yield "a bare PyAV decode of it", lambda: bare([str(inputs.mp3)])
        yield "ten such files", lambda: many([inputs.mp3] * 10)
        yield f"{len(inputs.files)} utterances as files", lambda: many(inputs.files)
        yield "an 11 s clip", lambda: model.transcribe(inputs.clip)
        yield "the same as a whole command", lambda: subprocess.run(command, check=True, capture_output=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("packed", type=Path)
    sizes = list(stand_in.DEPTHS)
    parser.add_argument(
        "--sizes", nargs="+", default=sizes, choices=[*sizes, "tiny"], help="files use the first"
    )
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--dtype")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument(
        "--keep", metavar="FOLDER", help="keep the MP3 and the stand-ins here, for another run"
    )
    args = parser.parse_args()
    hub = str(args.packed / "hub")
    with nullcontext(args.keep) if args.keep else tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(args.speech, Path(scratch), args.scale)
        print("| Stand-in | Type | Work | Seconds |\n|---|---|---|---|")
        for size in args.sizes:
            if not (folder := Path(scratch, size)).exists():
                stand_in.build(args.packed, folder, size)
            model = refimpl.load(folder, args.backend, args.dtype, cache_dir=hub)
            command = [
                sys.executable,
                "-m",
                "refimpl",
                "transcribe",
                inputs.wav,
                "-m",
                folder,
                "--model-dir",
                hub,
            ]
            command += ["--backend", args.backend, "--dtype", model.dtype]
            for name, work in jobs(model, inputs, command, size == args.sizes[0]):
                print(f"| {size} | {model.dtype} | {name} | {seconds(work):.3g} |", flush=True)
        print(model.ops.describe())


if __name__ == "__main__":
    main()
