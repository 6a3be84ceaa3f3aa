"""`refimpl transcribe - --live`: how soon text comes, and its word error rate beside the same audio whole.

    python benchmarks/live.py SPEECH [--model base] [--seconds 35] [--gap 0.8]

SPEECH is a folder of utterances with a manifest.tsv (file, language, text). Some from all over it are
written to the command's pipe in real time, with a pause after each. An utterance ends where it last comes
within 30 dB of its loudest 20 ms. Its delay runs from there to the line with its last words.
The error rates need the `bench` extra.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import refimpl
from refimpl.audio import read

RATE, STEP = 16000, 320


def recording(folder, seconds, gap):
    """The samples, and each utterance's text, start and end."""
    rows = list(csv.DictReader((folder / "manifest.tsv").read_text("utf-8").splitlines(), delimiter="\t"))
    samples, utterances = np.zeros(0, np.float32), []
    for row in (row for offset in range(10) for row in rows[9 - offset :: 10]):
        if (start := len(samples) / RATE) >= seconds:
            break
        x = read(folder / row["file"])
        power = np.square(x[: len(x) // STEP * STEP]).reshape(-1, STEP).mean(1)
        end = (np.flatnonzero(power > power.max() / 1000)[-1] + 1) * STEP / RATE
        utterances.append((row["text"], start, start + end))
        samples = np.concatenate([samples, x, np.zeros(round(gap * RATE), np.float32)])
    return (samples * 32767).astype("<i2"), utterances


def live(args, samples, lead_in):
    """Each segment of `samples`, with when it came. The lead-in is sent first, while the model loads."""
    command = [sys.executable, "-m", "refimpl", "transcribe", "-", "--live", "--raw", "-f", "json"]
    command += ["--model", args.model, "--backend", args.backend]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        lines, offset = [], len(lead_in) / RATE
        reader = threading.Thread(
            target=lambda: lines.extend((time.perf_counter(), json.loads(line)) for line in process.stdout)
        )
        reader.start()
        process.stdin.write(lead_in.tobytes())
        while not lines and reader.is_alive():
            time.sleep(0.1)
        time.sleep(2)
        zero, padded = time.perf_counter(), np.pad(samples, (0, 2 * RATE))
        for at in range(0, len(padded), STEP):
            time.sleep(max(zero + (at + STEP) / RATE - time.perf_counter(), 0))
            process.stdin.write(padded[at : at + STEP].tobytes())
        process.stdin.close()
        reader.join()
    return [(came - zero, s["start"] - offset, s["text"]) for came, s in lines if s["start"] > offset - 1]


def error_rate(reference, text):
    import jiwer
    from whisper.normalizers import EnglishTextNormalizer

    normalise = EnglishTextNormalizer()
    return round(100 * jiwer.wer(normalise(reference), normalise(text)), 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--model", default="base")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seconds", type=float, default=35)
    parser.add_argument("--gap", type=float, default=0.8, help="seconds of silence after each utterance")
    args = parser.parse_args()
    samples, utterances = recording(args.speech, args.seconds, args.gap)
    segments = live(args, samples, np.pad(samples[: 3 * RATE], (0, 2 * RATE)))
    delays = [
        round(max(times) - end, 2)
        for _, start, end in utterances
        if (times := [came for came, begins, _ in segments if start - 0.3 <= begins < end])
    ]
    result = {"seconds": round(len(samples) / RATE), "utterances": len(utterances), "delays_s": delays}
    result |= {"median_delay_s": statistics.median(delays), "longest_delay_s": max(delays)}
    if find_spec("jiwer") and find_spec("whisper"):
        reference = " ".join(text for text, _, _ in utterances)
        whole = refimpl.load(args.model, args.backend).transcribe(samples, progress=False).text
        result["words"] = len(reference.split())
        result["live_wer"] = error_rate(reference, " ".join(text for _, _, text in segments))
        result["whole_wer"] = error_rate(reference, whole)
    print(json.dumps(result))
