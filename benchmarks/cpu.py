"""The CPU tables: refimpl beside its peers, each as a whole process, on an otherwise idle Linux machine.

    python benchmarks/cpu.py FOLDER/test [--sizes base small] [--minutes 1 4 20] [--decoding]

FOLDER is from whisper_recordings.py; nothing is tuned on its test half. Times are the best of --repeats
runs, taken in turn. Needs the `bench` extra.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from threadpoolctl import threadpool_info
from whisper_accuracy import errors

from refimpl.families import published_sizes

RATE = 16000
PEERS = Path(__file__).parent / "peers"
PEER = PEERS / "on_cpu.py"
LIBRARIES = ("numpy", "torch", "transformers", "openai-whisper", "faster-whisper", "ctranslate2")


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float
    output: str


def run(*arguments, offline=True):
    """Timed runs are offline, so that nobody waits for the hub."""
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    environment = os.environ | ({"HF_HUB_OFFLINE": "1"} if offline else {})
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=output, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0), log.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
        return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output.read())


def transcribers(size, converted, audio):
    ours = ["-m", "refimpl", "transcribe", audio, "--model", size, "--backend", "cpu"]
    return {
        "refimpl": [*ours, "--language", "en", "-f", "json"],
        "openai-whisper": [PEERS / "openai_whisper.py", size, audio, '{"language": "en"}'],
        "transformers": [PEER, "transformers", size, audio],
        "faster-whisper": [PEER, "faster_whisper", converted, audio],
        "faster-whisper-batched": [PEER, "faster_whisper", converted, audio, "batched"],
    }


def recording(folder, minutes, path):
    """English utterances of the folder, shuffled and joined by short pauses. Returns them as turns."""
    manifest, random = json.loads((folder / "manifest.json").read_text()), np.random.default_rng(0)
    utterances = {}
    for entry in (entry for entry in manifest if entry["set"] in ("read", "telephone")):
        samples = soundfile.read(folder / entry["file"], dtype="float32")[0]
        for turn in entry["turns"]:
            utterances[turn["text"]] = samples[round(turn["start"] * RATE) : round(turn["end"] * RATE)], turn
    parts, turns, pool = [], [], list(utterances.values())
    while sum(map(len, parts)) < (60 * minutes - 3) * RATE:
        for samples, turn in (pool[i] for i in random.permutation(len(pool))):
            if sum(map(len, parts)) + len(samples) <= 60 * minutes * RATE:
                parts += [samples, np.zeros(RATE // 5)]
                turns.append(turn)
    soundfile.write(path, np.concatenate(parts)[: round(60 * minutes * RATE)], RATE)
    return turns


def matmul_rate():
    """BLAS's best FLOP/s in float32, on all the cores."""
    a, times = np.ones((3072, 3072), np.float32), []
    for _ in range(5):
        start = time.perf_counter()
        a @ a
        times.append(time.perf_counter() - start)
    return 2 * len(a) ** 3 / min(times)


def least_flops(size, seconds, tokens):
    """The arithmetic of full windows that are each encoded once, and of tokens that are each decoded once."""
    config = published_sizes()[size][0]
    width, encoder, decoder = (config[key] for key in ("d_model", "encoder_layers", "decoder_layers"))
    window = 2 * 1500 * width * ((3 + 12 * encoder + 2 * decoder) * width + 2 * encoder * 1500)
    token = 2 * width * (decoder * (14 * width + 2 * 1500) + config["vocab_size"])
    return seconds / 30 * window + tokens * token


def table(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def prepare(size, converted):
    """Download and convert, which is not timed. One short run fetches whatever else refimpl needs."""
    if not converted.exists():
        run(PEER, "convert", size, converted, offline=False)
    run(
        "-c", f"import numpy, refimpl; refimpl.load({size!r}, 'cpu').transcribe(numpy.ones(9))", offline=False
    )


def transcription(args):
    args.cache.mkdir(parents=True, exist_ok=True)
    files = [args.cache / f"{minutes:g}-minutes.wav" for minutes in args.minutes]
    references = [recording(args.folder, *pair) for pair in zip(args.minutes, files)]
    rate = matmul_rate()
    print(f"matmul: {rate / 1e9:.0f} GFLOP/s")
    columns = "Seconds", "CPU seconds", "Peak MiB", "WER, %", "Of the matmul rate", "refimpl's speed-up"
    table("Model", "Audio, s", "Program", *columns)
    for size in args.sizes:
        prepare(size, converted := args.cache / f"ctranslate2-{size}")
        for audio, turns in zip(files, references):
            commands, duration = transcribers(size, converted, audio), soundfile.info(audio).duration
            names = ["refimpl", *args.peers]
            rounds = [{name: run(*commands[name]) for name in names} for _ in range(args.repeats)]
            best = {name: min(runs[name] for runs in rounds) for name in names}
            tokens = sum(len(segment["tokens"]) for segment in json.loads(best["refimpl"].output)["segments"])
            for name, (seconds, cpu_seconds, mebibytes, output) in best.items():
                result = json.loads(output)
                text = result["text"] if isinstance(result, dict) else result
                wrong, words = errors({"set": "", "turns": turns}, [{"text": text}])
                share = least_flops(size, duration, tokens) / seconds / rate
                print(
                    f"| {size} | {duration:.0f} | {name} | {seconds:.2f} | {cpu_seconds:.2f} "
                    f"| {mebibytes:.0f} | {100 * wrong / words:.1f} | {share:.0%} "
                    f"| {seconds / best['refimpl'].seconds:.2f} |",
                    flush=True,
                )


def decoding(args):
    table("Decoding, batch 1", "refimpl, tokens/s", "torch, tokens/s", "Speed-up", "Peak MiB, each")
    peers = {args.llama: ["decode_llama", args.llama]}
    if args.auristream:
        peers["auristream-100m"] = ["decode_auristream", "auristream-100m", args.auristream]
    for name, peer in peers.items():
        sides = [["decode_refimpl", name], peer]
        rounds = [[run(PEER, *side, offline=False) for side in sides] for _ in range(args.repeats)]
        ours, theirs = (max(float(result.output) for result in side) for side in zip(*rounds))
        memory = " / ".join(f"{result.mebibytes:.0f}" for result in rounds[0])
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | {memory} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--minutes", nargs="+", type=float, default=[1, 4, 20])
    parser.add_argument("--sizes", nargs="+", default=["base", "small"])
    peers = ["openai-whisper", "faster-whisper-batched", "faster-whisper", "transformers"]
    parser.add_argument("--peers", nargs="*", default=peers[:2], choices=peers)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "refimpl-benchmarks")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--llama", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--auristream", type=Path, help="a package folder with the authors' code")
    parser.add_argument("--decoding", action="store_true", help="add the tokens/s table")
    args = parser.parse_args()
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    print(names[0].partition(": ")[2] if names else "CPU", f"with {len(os.sched_getaffinity(0))} cores")
    for blas in threadpool_info():  # OPENBLAS_CORETYPE can hold numpy, alone, to an older kernel
        print(f"{blas['internal_api']}: {blas.get('architecture')} kernels, {blas['num_threads']} threads")
    print(", ".join(f"{name} {version(name)}" for name in LIBRARIES))
    if args.folder:
        transcription(args)
    if args.decoding:
        decoding(args)


if __name__ == "__main__":
    main()
