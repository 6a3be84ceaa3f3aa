"""`refimpl generate`."""

import argparse
from contextlib import ExitStack

from ..output import atomic
from . import common
from .common import SAMPLING, check_output, given, load_model

EXAMPLES = """\
  refimpl generate prompt.npy --model ./auristream -n 20
  refimpl generate prompt.npy --model ./auristream -n 500 --temperature 1 --top-k 50 --seed 0 -o next.npy"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tokens", metavar="TOKENS", help="a .npy file of cochlear token ids, [T] or [B, T]")
    parser.add_argument(
        "-o", "--output", help="a .npy file for the new ids (default: print a line for each row)"
    )
    parser.add_argument("--logits", metavar="FILE", help="a .npy file for each step's unfiltered logits")
    common.add_model_arguments(parser)
    common.add_sampling_arguments(parser, "200 are a second (default: fill the window)")
    common.add_window_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from ..auristream.tokens import read_tokens

    check_output(args.output, (".npy",), args.tokens)
    check_output(args.logits, (".npy",), args.tokens, args.output)
    batch = read_tokens(args.tokens).ndim == 2
    options = given(args, *SAMPLING)
    with ExitStack() as stack:
        wanted = {"tokens": args.output, "logits": args.logits}
        partials = {field: stack.enter_context(atomic(path)) for field, path in wanted.items() if path}
        model = load_model(args, "score")  # every family generates, but only AuriStream from tokens alone
        result = model.generate(args.tokens, return_logits=bool(args.logits), **options)
        rows = result if batch else [result]
        for field, partial in partials.items():
            values = np.array([getattr(row, field) for row in rows], np.int64 if field == "tokens" else None)
            with partial.open("wb") as file:
                np.save(file, values if batch else values[0])
    for row in [] if args.output else rows:
        print(*row.tokens)
