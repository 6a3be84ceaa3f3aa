"""`refimpl vectors`."""

import argparse
from pathlib import Path

from .common import note

EXAMPLES = "  refimpl vectors -o vectors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="a new or empty folder"
    )


def run(args: argparse.Namespace) -> None:
    from ..porting.vectors import write_vectors

    note(f"{args.output / 'manifest.json'} lists {write_vectors(args.output)} cases")
