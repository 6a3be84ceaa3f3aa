"""`refimpl score`."""

import argparse
import math
import sys
from contextlib import nullcontext
from typing import Any

from ..output import atomic
from .common import add_model_arguments, add_window_arguments, check_output, given, load_model

EXAMPLES = """\
  refimpl score story.npy --model ./auristream
  refimpl score story.npy --model ./auristream --bits --hop 1024 -o surprisal.csv"""
DIGITS = {"time": "%.3f", "surprisal": "%.6f", "entropy": "%.6f"}  # the other columns are whole numbers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tokens", metavar="TOKENS", help="a .npy file of cochlear token ids, [T] or [B, T]")
    parser.add_argument("-o", "--output", help="a .tsv, .csv or .npz file (default: TSV on standard output)")
    parser.add_argument("--bits", action="store_true", help="in place of nats")
    add_model_arguments(parser)
    add_window_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from ..auristream.tokens import RATE, read_tokens

    check_output(args.output, (".tsv", ".csv", ".npz"), args.tokens)
    ids = read_tokens(args.tokens)
    with atomic(args.output) if args.output else nullcontext() as partial:
        scores = load_model(args, "score").score(args.tokens, **given(args))
        *row, index = np.indices(ids.shape)
        columns: dict[str, Any] = {"sequence": row[0]} if row else {}
        columns |= {"index": index, "time": index / RATE, "token": ids}
        for name in ("surprisal", "entropy"):
            values = np.array([getattr(one, name) for one in scores] if row else getattr(scores, name))
            columns[name] = values / math.log(2) if args.bits else values
        if partial and args.output.lower().endswith(".npz"):
            with partial.open("wb") as file:
                np.savez(file, version=1, unit="bits" if args.bits else "nats", **columns)
        else:
            delimiter = "," if partial and args.output.lower().endswith(".csv") else "\t"
            table = np.column_stack([column.ravel() for column in columns.values()])
            digits, header = [DIGITS.get(name, "%d") for name in columns], delimiter.join(columns)
            np.savetxt(partial or sys.stdout, table, digits, delimiter, header=header, comments="")
