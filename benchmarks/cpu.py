"""The CPU table: refimpl beside its peers, each as a whole process, on an otherwise idle Linux machine.

    python benchmarks/cpu.py AUDIO... [--sizes base small] [--auristream FOLDER]

AUDIO is English speech: a 16 kHz mono file, or a folder whose manifest.tsv lists files to join into one.
Needs the `bench` extra. Times are the best of --repeats runs, taken in turn.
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

import soundfile
from threadpoolctl import threadpool_info
from whisper_parity import long_file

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
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
        return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output.read())


def transcribers(size, converted, audio):
    ours = ["-m", "refimpl", "transcribe", audio, "--model", size, "--backend", "cpu"]
    return {
        "refimpl": [*ours, "--language", "en", "-f", "json"],
        "openai-whisper": [PEERS / "openai_whisper.py", size, audio, '{"language": "en"}'],
        "transformers": [PEER, "transformers", size, audio],
        "faster-whisper": [PEER, "faster_whisper", converted, audio],
        "faster-whisper, batched": [PEER, "faster_whisper", converted, audio, "batched"],
    }


def one_file(path, scratch):
    if not path.is_dir():
        return path
    soundfile.write(joined := scratch / f"{path.name}.wav", long_file(path)[0], 16000)
    return joined


def table(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def transcription(args, scratch):
    table("Model", "Audio", "Program", "Seconds", "CPU seconds", "Peak MiB", "Words", "refimpl's speed-up")
    recordings = [one_file(path, scratch) for path in args.audio]
    for size in args.sizes:
        run(PEER, "convert", size, scratch / size, offline=False)  # which also downloads it
        run("-c", f"import refimpl; refimpl.load({size!r}, 'cpu')", offline=False)
        for audio in recordings:
            commands = transcribers(size, scratch / size, audio)
            names = [name for name in commands if name == "refimpl" or name.startswith(tuple(args.peers))]
            rounds = [{name: run(*commands[name]) for name in names} for _ in range(args.repeats)]
            best = {name: min(runs[name] for runs in rounds) for name in names}
            for name, (seconds, cpu_seconds, mebibytes, output) in best.items():
                result = json.loads(output)
                words = len((result["text"] if isinstance(result, dict) else result).split())
                print(
                    f"| {size} | {audio.name}, {soundfile.info(audio).duration:.0f} s | {name} "
                    f"| {seconds:.2f} | {cpu_seconds:.2f} | {mebibytes:.0f} | {words} "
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
    parser.add_argument("audio", nargs="*", type=Path)
    parser.add_argument("--sizes", nargs="+", default=["base", "small"])
    peers = ["openai-whisper", "transformers", "faster-whisper"]
    parser.add_argument("--peers", nargs="*", default=peers, choices=peers)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--llama", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--auristream", type=Path, help="a package folder with the authors' code")
    parser.add_argument("--no-decoding", action="store_true", help="leave out the tokens/s table")
    args = parser.parse_args()
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    print(names[0].partition(": ")[2] if names else "CPU", f"with {len(os.sched_getaffinity(0))} cores")
    for blas in threadpool_info():  # OPENBLAS_CORETYPE can hold numpy, alone, to an older kernel
        print(f"{blas['internal_api']}: {blas.get('architecture')} kernels, {blas['num_threads']} threads")
    print(", ".join(f"{name} {version(name)}" for name in LIBRARIES))
    if args.audio:
        with tempfile.TemporaryDirectory() as scratch:
            transcription(args, Path(scratch))
    if not args.no_decoding:
        decoding(args)


if __name__ == "__main__":
    main()
