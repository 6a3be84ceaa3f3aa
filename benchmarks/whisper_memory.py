"""Peak memory and CPU time of `refimpl transcribe` on a recording repeated to several lengths.

python benchmarks/whisper_memory.py FOLDER --model tiny --minutes 10 180

FOLDER is as for whisper_parity.py.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import soundfile
from whisper_parity import long_file


def measure(samples, minutes, model, backend):
    with tempfile.TemporaryDirectory() as folder:
        path, length = Path(folder) / "long.wav", round(minutes * 60 * 16000)
        with soundfile.SoundFile(path, "w", 16000, 1) as file:
            for start in range(0, length, len(samples)):
                file.write(samples[: length - start])
        command = ["transcribe", path, "--model", model, "--backend", backend, "-f", "json", "-o", folder]
        process = subprocess.Popen(
            [sys.executable, "-m", "refimpl", *command], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        words = len(json.loads(path.with_suffix(".json").read_text())["text"].split())
    seconds, peak = round(usage.ru_utime + usage.ru_stime, 1), round(usage.ru_maxrss / 976.5625)
    return {"minutes": minutes, "peak_mb": peak, "cpu_s": seconds, "words": words}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--minutes", type=float, nargs="+", default=[10, 180])
    args = parser.parse_args()
    samples, _ = long_file(args.folder)
    for minutes in args.minutes:
        print(json.dumps(measure(samples, minutes, args.model, args.backend)), flush=True)
