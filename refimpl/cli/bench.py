"""`refimpl bench`."""

import argparse
import json
import time

from ..errors import InputError
from .common import add_model_arguments, load_model

EXAMPLES = """  refimpl bench --model base
  refimpl bench --random turbo --batch 32
  refimpl bench --random voxtral-mini --dtype int8"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--random",
        metavar="SIZE",
        help="random weights instead of --model: tiny, base, small, medium, large-v3, turbo, voxtral-mini, "
        "voxtral-small, auristream-100m, auristream-1b or auristream-7b",
    )
    parser.add_argument("--batch", type=int, default=1, help="windows or prompts at once (default: 1)")
    parser.add_argument(
        "--tokens", type=int, help="for each row (default: Whisper 100, Voxtral 256, AuriStream 500)"
    )
    parser.add_argument("--repeats", type=int, default=5, help="timed runs; the median is given (default: 5)")
    add_model_arguments(parser, required=False)


def run(args: argparse.Namespace) -> None:
    from ..checks import whole
    from ..families import family_module, load_random

    if (args.model is None) == (args.random is None):
        raise InputError("give either --model or --random")
    batch, repeats = whole("--batch", args.batch, 1), whole("--repeats", args.repeats, 1)
    tokens = None if args.tokens is None else whole("--tokens", args.tokens, 2)
    start = time.perf_counter()
    model = load_model(args) if args.model else load_random(args.random, args.backend, args.dtype)
    name = args.model or f"{args.random} (random weights)"
    report = {"model": name, "load_seconds": time.perf_counter() - start}
    bench = family_module(model.family, "bench")
    report |= {"batch": batch, "tokens": tokens or bench.TOKENS, "repeats": repeats}
    report |= bench.measure(model, batch, tokens or bench.TOKENS, repeats) | model.ops.describe()
    rounded = {key: round(value, 4) if isinstance(value, float) else value for key, value in report.items()}
    print(json.dumps(rounded, indent=2))
