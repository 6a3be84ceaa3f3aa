"""The whole GPU table of docs/performance.md, ours beside PyTorch in one run.

    python benchmarks/gpu.py [--auristream FOLDER] [--json FILE]

It needs the bench and a CUDA extra, an otherwise idle card of 80 GB, and about seven minutes. FOLDER is
a package that holds the authors' modeling_auristream.py; without it those rows have no peer.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cupy

from refimpl.auristream import bench as auristream_bench
from refimpl.families import published_sizes
from refimpl.voxtral import bench as voxtral_bench

PEER = [sys.executable, str(Path(__file__).parent / "peers" / "torch_gpu.py")]
OURS = [sys.executable, "-m", "refimpl", "bench", "--backend", "cuda"]
RUNS = [(size, batch, None) for size in ("turbo", "large-v3") for batch in (1, 32)]
RUNS += [("voxtral-mini", 1, None), ("voxtral-mini", 1, "int8")]
RUNS += [("auristream-100m", 1, None), ("auristream-1b", 1, None)]
COLD = """
import sys, refimpl
from refimpl import bench
from refimpl.whisper import bench as whisper_bench
whisper_bench.transcribe_noise(refimpl.load(sys.argv[1], "cuda"), bench.noise(1), whisper_bench.TOKENS)
"""


def ours(size, batch, dtype):
    """`refimpl bench`, and the most memory that its process took on the card, its context included."""
    free = least = cupy.cuda.runtime.memGetInfo()[0]
    command = [*OURS, "--random", size, "--batch", str(batch), *(["--dtype", dtype] if dtype else [])]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            least = min(least, cupy.cuda.runtime.memGetInfo()[0])
            time.sleep(0.02)
        return json.load(process.stdout) | {"peak_gb": (free - least) / 1e9}


def peers(results, authors):
    """They compile side by side, then take turns on the card."""
    started = {}
    for (size, batch, dtype), result in results.items():
        if dtype is None and (authors or "auristream" not in size):
            command = [*PEER, "serve", size, str(batch), str(result["tokens"]), authors or ""]
            started[size, batch] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
    ready = {key: process for key, process in started.items() if "ready\n" in process.stdout}
    times = {}
    for key, process in ready.items():
        times[key] = json.loads(process.communicate("\n")[0].splitlines()[-1])
        print(key, times[key], file=sys.stderr, flush=True)
    return times


def process_seconds(command):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def encoder_flops():
    return 32 * (2 * 1500 * 12 * 1280**2 + 4 * 1500**2 * 1280)


def table(results, theirs, ceiling):
    """Rows of (work, unit, our figure, each peer's figure, the share of the card's ceiling that we reach)."""
    flops, bandwidth = ceiling["flops"], ceiling["bytes_per_second"]

    def peer(size, batch, figure):
        return {setup: figure(times) for setup, times in theirs.get((size, batch), {}).items()}

    for (size, batch, dtype), result in results.items():
        config, tokens = published_sizes()[size][0], result["tokens"]
        if config["model_type"] == "whisper":
            layers, audio = config["decoder_layers"], 30 * batch
            step = 2 * (layers * (14 * 1280**2 + batch * 2 * 1280 * (1500 + tokens / 2)) + 51866 * 1280)
            floor = (
                batch * (encoder_flops() + layers * 4 * 1500 * 1280**2) / flops + tokens * step / bandwidth
            )
            work, speed = f"Whisper {size}, batch {batch}", result["times_real_time"]
            for name, label in [
                ("whole", work),
                ("without_rules", f"{work}, the peer without timestamp rules"),
            ]:
                others = peer(size, batch, lambda times, name=name, audio=audio: audio / times[name])
                yield label, "x real time", speed, others, floor / result["seconds"]
            continue
        if config["model_type"] == "voxtral":
            weights, head, cache, prompt = (
                30 * 106_954_752,
                131072 * 3072,
                30 * 2048,
                len(voxtral_bench.PROMPT),
            )
        else:
            width, layers = config["n_embd"], config["n_layer"]
            weights, head, cache, prompt = (
                layers * 12 * width**2,
                8192 * width,
                layers * 2 * width,
                auristream_bench.PROMPT_LENGTH,
            )
        step = (weights + head) * (1 if dtype else 2) + 2 * cache * (prompt + tokens / 2)
        speed = result["decode_tokens_per_second"]
        others = peer(
            size, batch, lambda times, tokens=tokens: (tokens - 1) / (times["whole"] - times["first"])
        )
        yield f"{size} decode, {result['dtype']}", "tokens/s", speed, others, speed * step / bandwidth
        if size == "voxtral-mini" and not dtype:
            floor, took = (encoder_flops() + 2 * weights * prompt) / flops, result["first_token_ms"]
            yield (
                f"{size}, 30 s to first token",
                "ms",
                took,
                peer(size, batch, lambda t: 1e3 * t["first"]),
                1e3 * floor / took,
            )
        if config["model_type"] == "AuriStream":
            floor, took = (2 * weights * 4096 + cache * 4096**2) / flops, result["full_context_states_ms"]
            yield (
                f"{size}, 4,096 states",
                "ms",
                took,
                peer(size, batch, lambda t: 1e3 * t["states"]),
                1e3 * floor / took,
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--auristream", metavar="FOLDER")
    parser.add_argument("--json", type=Path, help="also write the rows here, for benchmarks/chart.py")
    args = parser.parse_args()

    results = {run: ours(*run) for run in RUNS}
    print(*results.values(), sep="\n", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        ceiling = json.loads(
            subprocess.run([*PEER, "prepare", folder], stdout=subprocess.PIPE, check=True).stdout
        )
        cold = process_seconds([sys.executable, "-c", COLD, folder]), process_seconds([*PEER, "cold", folder])
    print(ceiling, cold, file=sys.stderr, flush=True)
    rows = list(table(results, peers(results, args.auristream), ceiling))
    rows.append(("Process start to first window, turbo", "s", cold[0], {"sdpa": cold[1]}, None))

    print(f"{results[RUNS[0]]['card']}: {ceiling}\n")
    print("| Work | Unit | refimpl | Peers | Ahead by | Of the ceiling |")
    print("|---|---|---|---|---|---|")
    report = []
    for work, unit, figure, others, share in rows:
        lead = min((x / figure if unit in ("s", "ms") else figure / x for x in others.values()), default=None)
        report.append(
            {"work": work, "unit": unit, "ours": figure, "peers": others, "lead": lead, "share": share}
        )
        listed = ", ".join(f"{name} {value:.4g}" for name, value in others.items())
        cells = (
            work,
            unit,
            f"{figure:.4g}",
            listed,
            f"{lead:.1f}x" if lead else "",
            f"{share:.0%}" if share else "",
        )
        print("|", " | ".join(cells), "|")
    for (size, batch, _), result in results.items():
        print(f"Peak memory, {size}, batch {batch}, {result['dtype']}: {result['peak_gb']:.2f} GB")
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
