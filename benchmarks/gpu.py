"""`refimpl bench` on a GPU beside PyTorch, in one run. gpu_jobs.py times the whole job.

    python benchmarks/gpu.py [--models turbo large-v3] [--auristream FOLDER] [--json FILE]

It needs the bench and a CUDA extra, and an otherwise idle card of 80 GB. FOLDER is a package that holds the
authors' modeling_auristream.py; without it those rows have no peer. A lead is over the fastest peer in the
row. Peers compute in the family's 16-bit type, whatever ours is.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from refimpl import bench
from refimpl.families import family_module, load_random, published_sizes

PEERS = Path(__file__).parent / "peers"
TORCH, TUNED = ([sys.executable, str(PEERS / name)] for name in ("torch_gpu.py", "tuned_torch_whisper.py"))
MODELS = ["turbo", "large-v3", "voxtral-mini", "auristream-100m", "auristream-1b"]
CROSS_KV = {"default": {}, "cached": {"cross_kv_layer_bytes": None}, "none": {"cross_kv_layer_bytes": 0}}
TRANSFORMERS_BATCH = 32  # a larger one would not fit beside the others that are waiting for the card
TUNED_BATCH = 128  # large-v3 does not fit at twice this, so it stands for any larger batch
COLD = """
import sys, refimpl
from refimpl import bench
from refimpl.whisper import bench as whisper_bench
whisper_bench.transcribe_noise(refimpl.load(sys.argv[1], "cuda"), bench.noise(1), whisper_bench.TOKENS)
"""


class Run(NamedTuple):
    size: str
    batch: int
    tokens: int
    dtype: str | None = None
    cross_kv: str = "default"
    clip: int = 30  # seconds, for Voxtral

    @property
    def config(self):
        return published_sizes()[self.size][0]

    @property
    def family(self):
        return self.config["model_type"].lower()


def runs(size, args):
    dtypes, family = [None, *args.dtypes], Run(size, 1, 1).family
    if family == "whisper":
        lengths = args.tokens if size == "large-v3" else args.tokens[:1]
        shapes = [(batch, lengths[0]) for batch in args.batches] + [
            (max(args.batches), n) for n in lengths[1:]
        ]
        return [
            Run(size, *shape, dtype, form) for shape in shapes for dtype in dtypes for form in args.cross_kv
        ]
    if family == "voxtral":
        clips = [
            Run(size, batch, args.tokens[0], dtype) for batch in args.batches if batch > 1 for dtype in dtypes
        ]
        return [Run(size, 1, 256, dtype, clip=clip) for clip in (30, 120) for dtype in (None, "int8")] + clips
    return [Run(size, 1, 500)]


def measure(run, backend):
    """What `refimpl bench` does, with the form of cross-attention and the length of a clip to choose."""
    model = load_random(run.size, backend, run.dtype)
    vars(model.ops).update(CROSS_KV[run.cross_kv])
    if run.clip == 30:
        repeats = 3 if run.batch < TUNED_BATCH else 1  # a run of seconds varies little
        result = family_module(model.family, "bench").measure(model, run.batch, run.tokens, repeats)
    else:
        prompt, audio = (
            [1, 3, 25, *[24] * (375 * run.clip // 30), 4, 34],
            bench.noise(1)[0].repeat(run.clip // 30),
        )
        result = bench.generation(model, [prompt], [audio], run.tokens, 3)
    return result | model.ops.describe()


def free_memory(backend):
    if backend != "cuda":
        return 0
    import cupy

    return cupy.cuda.runtime.memGetInfo()[0]


def ours(run, backend):
    """In a process of its own, with the most memory that it took on the card, its context included."""
    free = least = free_memory(backend)
    command = [sys.executable, __file__, "--backend", backend, "--one", json.dumps(run)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            least = min(least, free_memory(backend))
            time.sleep(0.02)
        result = None if process.returncode else json.load(process.stdout) | {"peak_gb": (free - least) / 1e9}
    print(run, result or "FAILED", file=sys.stderr, flush=True)
    return result


def take_turns(commands):
    """They compile side by side, and then each has the card to itself. Gives {batch: {set-up: times}}."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = {
        batch: subprocess.Popen(list(map(str, command)), **pipes) for batch, command in commands.items()
    }
    ready = {batch: process for batch, process in started.items() if "ready\n" in process.stdout}
    times = {
        batch: json.loads(process.communicate("\n")[0].splitlines()[-1]) for batch, process in ready.items()
    }
    print(times, f"FAILED: {sorted(commands.keys() - ready)}" * (len(ready) < len(commands)), file=sys.stderr)
    return times


def peers(work, args):
    first, counts = work[0], {}
    for run in work:
        counts.setdefault(run.batch, {})[run.tokens] = None
    groups = []
    if "tuned" in args.peers and first.family == "whisper":
        groups.append(
            {
                batch: [*TUNED, first.size, min(batch, TUNED_BATCH), *tokens]
                for batch, tokens in counts.items()
            }
        )
    if "transformers" in args.peers and (args.auristream or first.family != "auristream"):
        fitting = [batch for batch in counts if batch <= TRANSFORMERS_BATCH]
        groups.append(
            {n: [*TORCH, "serve", first.size, n, next(iter(counts[n])), args.auristream] for n in fitting}
        )
    found = list(map(take_turns, groups))
    return {batch: {k: v for times in found for k, v in times.get(batch, {}).items()} for batch in counts}


def encoder_flops(width=1280, layers=32):
    return layers * (2 * 1500 * 12 * width**2 + 4 * 1500**2 * width)


def whisper_floor(run, ceiling):
    """Seconds of arithmetic and of reading, in 16 bits, with the cheaper form of cross-attention."""
    width, layers = run.config["d_model"], run.config["decoder_layers"]

    def seconds(cached):
        flops = encoder_flops(width, run.config["encoder_layers"]) + cached * layers * 4 * 1500 * width**2
        rows = run.batch * width * (1500 * (1 + cached) + run.tokens)
        step = 2 * (layers * ((16 - 2 * cached) * width**2 + rows) + run.config["vocab_size"] * width)
        return run.batch * flops / ceiling["flops"] + run.tokens * step / ceiling["bytes_per_second"]

    return min(seconds(True), seconds(False))


def row(work, unit, result, figure, others, share=None):
    lead = min((x / figure if unit in ("s", "ms") else figure / x for x in others.values()), default=None)
    described = {"work": work, "unit": unit, "dtype": result["dtype"], "peak_gb": result.get("peak_gb")}
    return described | {"ours": figure, "peers": others, "lead": lead, "share": share}


def rows(run, result, theirs, ceiling):
    """`theirs` has each set-up's seconds by the number of tokens, and for AuriStream's states."""
    half, count = "float16" if run.family == "whisper" else "bfloat16", str(run.tokens)

    def others(figure):
        usable = {setup: times for setup, times in theirs.items() if count in times and run.clip == 30}
        return {f"{setup}, {half}": figure(times) for setup, times in usable.items()}

    if run.family == "whisper" or run.batch > 1:
        work = f"{run.size}, batch {run.batch}, {run.tokens} tokens"
        work += f", cross-attention KV: {run.cross_kv}" * (run.cross_kv != "default")
        unit, amount = ("windows/s", run.batch) if run.tokens == 64 else ("x real time", 30 * run.batch)
        modelled = run.family == "whisper" and not run.dtype
        share = whisper_floor(run, ceiling) / result["seconds"] if modelled else None
        their_amount = amount * min(TUNED_BATCH / run.batch, 1)
        yield row(
            work, unit, result, amount / result["seconds"], others(lambda t: their_amount / t[count]), share
        )
        return
    if run.family == "voxtral":
        weights, head, cache, prompt = 30 * 106_954_752, 131072 * 3072, 30 * 2048, 375 * run.clip // 30 + 5
        name, flops = f"{run.size}, {run.clip} s", run.clip // 30 * encoder_flops() + 2 * weights * prompt
        whole_pass, took, key = "to the first token", result["first_token_ms"], "1"
    else:
        width, layers = run.config["n_embd"], run.config["n_layer"]
        weights, head, cache = layers * 12 * width**2, 8192 * width, layers * 2 * width
        prompt = family_module("AuriStream", "bench").PROMPT_LENGTH
        name, flops = run.size, 2 * weights * 4096 + cache * 4096**2
        whole_pass, took, key = "4,096 states", result["full_context_states_ms"], "states"
    step = (weights + head) * (1 if run.dtype else 2) + 2 * cache * (prompt + run.tokens / 2)
    speed, decoding = (
        result["decode_tokens_per_second"],
        others(lambda t: (run.tokens - 1) / (t[count] - t["1"])),
    )
    shares = (speed * step / ceiling["bytes_per_second"], 1e3 * flops / ceiling["flops"] / took)
    yield row(f"{name}, decoding", "tokens/s", result, speed, decoding, shares[0])
    yield row(f"{name}, {whole_pass}", "ms", result, took, others(lambda t: 1e3 * t[key]), shares[1])


def best_batches(table):
    """Each side at the batch size that suits it."""
    groups = {}
    for item in (item for item in table if ", batch " in item["work"]):
        size, _, rest = item["work"].split(", ", 2)
        groups.setdefault((f"{size}, best batch, {rest}", item["unit"], item["dtype"]), []).append(item)
    for (work, unit, _), items in groups.items():
        best, listed = (
            max(items, key=lambda item: item["ours"]),
            [p for i in items for p in i["peers"].items()],
        )
        yield row(
            work, unit, best, best["ours"], dict(sorted(listed, key=lambda pair: pair[1])), best["share"]
        )


def cold_start():
    def seconds(command):
        return bench.median_seconds(lambda: subprocess.run(command, check=True, capture_output=True), 1)

    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*TORCH, "save", folder], check=True)
        took, theirs = seconds([sys.executable, "-c", COLD, folder]), seconds([*TORCH, "cold", folder])
    return row(
        "turbo, process start to first window", "s", {"dtype": "float16"}, took, {"sdpa, float16": theirs}
    )


def show(items):
    for item in items:
        listed = "; ".join(f"{name}: {value:.4g}" for name, value in item["peers"].items())
        forms = {"lead": "{:.1f}x", "share": "{:.0%}", "peak_gb": "{:.2f}"}
        rest = [form.format(item[key]) if item[key] else "" for key, form in forms.items()]
        cells = item["work"], item["unit"], item["dtype"], f"{item['ours']:.4g}", listed, *rest
        print("|", " | ".join(cells), "|", flush=True)
        yield item


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="*", default=MODELS, choices=published_sizes())
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 256])
    parser.add_argument(
        "--tokens",
        nargs="+",
        type=int,
        default=[100, 64],
        help="the later ones are for large-v3 at the largest batch",
    )
    parser.add_argument("--dtypes", nargs="*", default=["fp8"], help="to run besides 16 bits")
    parser.add_argument("--cross-kv", nargs="+", default=["default"], choices=CROSS_KV, help="forms to time")
    parser.add_argument(
        "--peers", nargs="*", default=["tuned", "transformers"], choices=["tuned", "transformers"]
    )
    parser.add_argument("--auristream", metavar="FOLDER", default="")
    parser.add_argument("--cold-start", action="store_true", help="add a row for a new process")
    parser.add_argument("--backend", default="cuda", help="cpu only tries the script")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    return parser.parse_args()


def main(args):
    ceiling = json.loads(subprocess.check_output([*TORCH, "ceiling"]))
    print(f"{ceiling}\n\n| Work | Unit | Our type | refimpl | Peers | Ahead by | Of the ceiling | Peak GB |")
    print("|---" * 8 + "|")
    table = []
    for size in args.models:
        results = {run: ours(run, args.backend) for run in runs(size, args)}
        theirs = peers(list(results), args)
        own = [r for run, got in results.items() if got for r in rows(run, got, theirs[run.batch], ceiling)]
        table += show([*own, *best_batches(own)])
    if args.cold_start:
        table += show([cold_start()])
    if args.json:
        args.json.write_text(json.dumps(table, indent=1))


if __name__ == "__main__":
    args = parse()
    print(json.dumps(measure(Run(*args.one), args.backend))) if args.one else main(args)
