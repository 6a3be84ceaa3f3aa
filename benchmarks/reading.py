"""How fast audio files are read, one at a time and read ahead, beside a bare PyAV loop that resamples.

python benchmarks/reading.py [--minutes 10] [--long-files 4] [--files 200] [--kind mp3]
"""

import argparse
import ctypes
import json
import sys
import tempfile
import threading
import time
from pathlib import Path

import av
import numpy as np
from scipy.signal import resample_poly

from refimpl.audio import Recording, read, read_ahead

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from media import encode  # noqa: E402

KINDS = [
    ("wav", 16000, 1),
    ("flac", 16000, 1),
    ("wav", 48000, 2),
    ("mp3", 44100, 2),
    ("m4a", 44100, 2),
    ("opus", 48000, 1),
]


def bare(paths):
    for path in paths:
        resampler = av.AudioResampler("s16", "mono", 16000)
        with av.open(path) as container:
            [out.to_ndarray() for frame in container.decode(audio=0) for out in resampler.resample(frame)]


def codec_alone(paths):
    for path in paths:
        with av.open(path) as container:
            for _ in container.decode(audio=0):
                pass


def serial(paths):
    for path in paths:
        Recording(path).close()


def ahead(paths):
    for recording in read_ahead(paths):
        recording.wait()
        recording.close()


def beside_launches(paths, gpu_batch):
    """While another thread does what launching kernels does: some Python, then a call without the GIL."""
    done, buffer = threading.Event(), ctypes.create_string_buffer(300_000)

    def launch():
        while not done.is_set():
            sum(range(800))
            ctypes.memset(buffer, 0, len(buffer))

    (thread := threading.Thread(target=launch)).start()
    for recording in read_ahead(paths, gpu_batch=gpu_batch):
        recording.wait()
        recording.close()
    done.set()
    thread.join()


def busy_threads(paths):
    beside_launches(paths, 0)


def busy_processes(paths):
    beside_launches(paths, 32)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=10, help="of each long file")
    parser.add_argument("--long-files", type=int, default=4)
    parser.add_argument("--kind", help="only this one")
    parser.add_argument("--files", type=int, default=200, help="of nine seconds")
    args = parser.parse_args()
    speech = read(ROOT / "examples" / "sample.flac")
    with tempfile.TemporaryDirectory() as folder:
        for kind, rate, channels in (row for row in KINDS if args.kind in (None, row[0])):
            for seconds, count in ((60 * args.minutes, args.long_files), (9, args.files)):
                samples = np.resize(resample_poly(speech, rate, 16000), round(seconds * rate))
                path = Path(folder, f"audio.{kind}")
                path.write_bytes(encode(kind, np.stack([samples] * channels, axis=1), rate))
                row = {"kind": kind, "rate": rate, "channels": channels, "seconds": seconds, "files": count}
                for way in (codec_alone, bare, serial, ahead, busy_threads, busy_processes):
                    start = time.perf_counter()
                    way([path] * count)
                    row[f"{way.__name__}_times_real_time"] = round(
                        seconds * count / (time.perf_counter() - start)
                    )
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
