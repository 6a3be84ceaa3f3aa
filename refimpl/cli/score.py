"""`refimpl score`."""

import argparse
import csv
import math
import sys
from contextlib import nullcontext
from typing import IO, Any

from ..output import atomic
from .common import add_model_arguments, add_window_arguments, check_output, given, load_model

EXAMPLES = """\
  refimpl score story.npy --model ./auristream
  refimpl score story.npy --model ./auristream --bits --hop 1024 -o surprisal.csv"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tokens", metavar="TOKENS", help="a .npy file of cochlear token ids, [T] or [B, T]")
    parser.add_argument("-o", "--output", help="a .tsv, .csv or .npz file (default: TSV on standard output)")
    parser.add_argument("--bits", action="store_true", help="in place of nats")
    add_model_arguments(parser)
    add_window_arguments(parser)


def write_table(file: IO[str], columns: dict[str, Any], delimiter: str) -> None:
    digits = {"time": ".3f", "surprisal": ".6f", "entropy": ".6f"}
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerow(columns)
    formats = [digits.get(name, "d") for name in columns]
    writer.writerows(
        map(format, row, formats) for row in zip(*(c.ravel().tolist() for c in columns.values()))
    )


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
        if partial is None:
            write_table(sys.stdout, columns, "\t")
        elif args.output.lower().endswith(".npz"):
            with partial.open("wb") as binary:
                np.savez(binary, version=1, unit="bits" if args.bits else "nats", **columns)
        else:
            with partial.open("w") as file:
                write_table(file, columns, "," if args.output.lower().endswith(".csv") else "\t")
