"""Plants each mistake in the upstream torch models, and counts what `refimpl.compare` places and names.

    python benchmarks/porting/proof.py results.jsonl --authors FOLDER

It needs the `golden` extra. FOLDER holds the AuriStream authors' code: see golden/auristream/generate.py.
Results are appended as they come, so a run that is stopped carries on where it left off.
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch_ports import PLANTS, Upstream

import refimpl

GOLDEN = Path(__file__).parents[2] / "golden"
MODELS = {family: (family, GOLDEN / family / "checkpoint") for family in ("whisper", "voxtral", "auristream")}
MODELS["whisper-tiny"] = ("whisper", "openai/whisper-tiny")
PRECISIONS = ("float32", "float16", "bfloat16")
VIEWS = {  # what the dump keeps
    "modules": r".*",
    "blocks": r"audio|tokens|.*(layers|h)\.\d+|proj_out|lm_head",
    "logits": r"audio|tokens|proj_out|lm_head",
}

E, D, A, L = (
    "model.encoder.layers",
    "model.decoder.layers",
    "model.audio_tower.layers",
    "model.language_model.layers",
)
SCALES = {
    "whisper": [f"{E}.1.self_attn", f"{D}.0.encoder_attn"],
    "voxtral": [f"{A}.0.self_attn", f"{L}.1.self_attn"],
    "auristream": ["h.1.attn"],
}
ROTARY = {"voxtral": [f"{L}.0.self_attn", f"{L}.1.self_attn"], "auristream": ["h.0.attn", "h.1.attn"]}
FRONT = {"whisper": ["mel"], "voxtral": ["mel"]}
NORMS = {
    "whisper": [f"{E}.0.self_attn_layer_norm", f"{D}.1.final_layer_norm"],
    "voxtral": [f"{A}.1.final_layer_norm", f"{L}.0.input_layernorm"],
    "auristream": ["h.1.norm2"],
}
SITES = {
    "tanh GELU": {
        "whisper": [f"{E}.1.activation_fn", f"{D}.0.activation_fn"],
        "voxtral": [f"{A}.0.activation_fn", "model.multi_modal_projector.act"],
    },
    "missing attention scale": SCALES,
    "doubled attention scale": SCALES,
    "missing bias": {
        "whisper": ["model.encoder.conv2", f"{D}.1.self_attn.q_proj"],
        "voxtral": [f"{A}.1.fc2"],
        "auristream": ["h.0.mlp.c_fc"],
    },
    "transposed weight": {
        "whisper": [f"{E}.0.self_attn.out_proj", f"{D}.1.fc1"],
        "voxtral": [f"{L}.1.self_attn.k_proj"],
        "auristream": ["h.1.attn.c_proj"],
    },
    "wrong epsilon": NORMS,
    "LayerNorm for RMSNorm": {
        "voxtral": [f"{L}.1.input_layernorm", "model.language_model.norm"],
        "auristream": ["h.0.norm2", "ln_f"],
    },
    **dict.fromkeys(["RoPE pairing", "RoPE sign", "RoPE base", "RoPE offset"], ROTARY),
    "missing causal mask": {
        "whisper": [f"{D}.0.self_attn", f"{D}.1.self_attn"],
        "voxtral": [f"{L}.1.self_attn"],
        "auristream": ["h.0.attn"],
    },
    "wrong key-head grouping": {"voxtral": ROTARY["voxtral"]},
    "swapped gate and up": {"voxtral": [f"{L}.0.mlp", f"{L}.1.mlp"]},
    **dict.fromkeys(["uncentred frames", "symmetric window", "HTK mel scale"], FRONT),
    "per-chunk mel floor": {"voxtral": ["quiet", "softer"]},
    "fp16 overflow": NORMS,
}


def loud(folder, copy):
    """A copy with one huge channel in its states, as large models have, so that fp16 can overflow."""
    if isinstance(folder, str):
        folder = refimpl.load(folder).folder
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.bin", "*.h5", "*.msgpack"))
    for file in copy.glob("*.safetensors"):
        tensors = {name: value.clone() for name, value in load_file(file).items()}
        for name, value in tensors.items():
            if name.endswith(
                ("embed_positions.weight", "wte.weight", "language_model.model.embed_tokens.weight")
            ):
                value[:, 5] = 400
        save_file(tensors, file, {"format": "pt"})
    return copy


def cases():
    """Each is (model, precision, mistake, site, Upstream's options)."""
    for model, (family, _) in MODELS.items():
        for precision in PRECISIONS:
            for seed in range(6 if model == "whisper-tiny" else 10):
                yield (
                    model,
                    precision,
                    None,
                    None,
                    {"seed": seed, "attention": ["eager", "sdpa"][seed // 2 % 2], "cast": seed % 3 == 2},
                )
            for mistake, sites in SITES.items():
                if mistake != "fp16 overflow" or precision == "float16":
                    yield from ((model, precision, mistake, site, {}) for site in sites.get(family, ()))


def views_of(model, precision, mistake, *_):
    """Sparse dumps of a faulty 16-bit port take long to search, so fewer are tried."""
    if mistake is None or precision == "float32":
        return list(VIEWS)
    return ["modules"] if model == "whisper-tiny" else ["modules", "blocks"]


def is_placed(first, site, tensors, kept):
    """Whether `first` is the dump's earliest tensor that the mistake reaches. Hooks fire in that order."""
    order = sorted(tensors, key=lambda name: name != "mel")
    if site.endswith("mlp"):
        reached = f"{site}.act_fn"
    elif site.endswith("attn"):
        reached = next(name for name in order if re.fullmatch(rf"{site}\.(out|o|c)_proj", name))
    else:
        reached = site if site in order else "mel"
    return first == next(name for name in order[order.index(reached) :] if name in kept - {"audio", "tokens"})


def run(case, views, authors, scratch):
    model, precision, mistake, site, options = case
    family, folder = MODELS[model]
    folder = loud(folder, scratch / "checkpoint") if mistake == "fp16 overflow" else folder
    port, ours = Upstream(family, folder, precision, authors, **options), refimpl.load(folder, "cpu")
    if mistake:
        PLANTS[mistake](port, site)
    tensors = port.dump()
    for view in views:
        kept = {name for name in tensors if re.fullmatch(VIEWS[view], name)}
        save_file({name: tensors[name] for name in kept}, scratch / "port.safetensors")
        start = time.process_time()
        report = refimpl.compare(scratch / "port.safetensors", ours, precision=precision)
        yield {
            "case": case,
            "view": view,
            "ok": report.ok,
            "unknown": report.unknown,
            "first": report.first,
            "cause": report.cause,
            "detail": report.detail,
            "placed": bool(mistake) and is_placed(report.first, site, tensors, kept),
            "ratio": max(row.error / row.noise if row.noise else float("inf") for row in report.rows),
            "seconds": round(time.process_time() - start, 2),
        }


def outcome(result):
    mistake = result["case"][2]
    if result["first"] is None:
        return "hidden"
    if not result["placed"]:
        return "late"
    return {mistake: "named", None: "placed"}.get(result["cause"], "misnamed")


def summarise(results):
    counts, ratios, misses = defaultdict(Counter), defaultdict(float), defaultdict(Counter)
    for result in results:
        (_, precision, mistake, *_), view = result["case"], result["view"]
        if mistake is None:
            counts[precision, view]["clean" if result["ok"] else "false alarms"] += 1
            ratios[precision, view] = max(ratios[precision, view], result["ratio"])
        else:
            counts[precision, view][kind := outcome(result)] += 1
            misses[precision, view].update([f"{mistake} {kind}"] * (kind != "named"))
    for group in sorted(counts):
        print(*group, dict(counts[group]), f"worst clean error/noise {ratios[group]:.1f}")
        print("".join(f"    {count} {what}\n" for what, count in sorted(misses[group].items())), end="")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--authors", type=lambda path: Path(path).resolve(), help="without it, no AuriStream")
    parser.add_argument(
        "--match", default="", help="run only the cases in which this regular expression is found"
    )
    parser.add_argument("--views", nargs="+", choices=VIEWS)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    args, start = parser.parse_args(), time.monotonic()
    args.results.touch()
    results = [json.loads(line) for line in args.results.read_text().splitlines()]
    done = {(json.dumps(result["case"]), result["view"]) for result in results}
    for case in cases():
        views = [view for view in args.views or views_of(*case) if (json.dumps(case), view) not in done]
        wanted = re.search(args.match, " ".join(map(str, case))) and (args.authors or case[0] != "auristream")
        if views and wanted and time.monotonic() - start < args.seconds:
            with tempfile.TemporaryDirectory() as scratch, args.results.open("a") as file:
                for result in run(case, views, args.authors, Path(scratch)):
                    results.append(result)
                    print(json.dumps(result), file=file, flush=True)
    summarise(results)


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
