"""`refimpl embed`."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from .common import add_model_arguments, add_window_arguments, check_output, describe, given, load_model, note

EXAMPLES = """\
  refimpl embed story.wav --model base --window 16 --hop 2 --bins 2 -o story.npz
  refimpl embed story.npy --model ./auristream --layers all --bins 2 -o story.safetensors
  refimpl embed story.wav --model base --layers 2,4-6 --intervals words.csv -o words.npz
  refimpl embed clips/*.wav --model base --intervals 'aligned/{stem}.TextGrid' --tier phones -o embeddings"""
FORMATS = ("npz", "safetensors")


def layer_list(text: str) -> list[int] | str:
    if text == "all":
        return text
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(-?\d{1,4})|(\d{1,4})-(\d{1,4})", part.strip())
        if not match or not (found := range(int(match[1] or match[2]), int(match[1] or match[3]) + 1)):
            raise argparse.ArgumentTypeError(f"{part!r} is not a number, a range such as 4-8, or all")
        layers += found
    return layers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="audio, a folder of it, or for AuriStream a .npy of tokens"
    )
    parser.add_argument("-o", "--output", required=True, help="a .npz or .safetensors file, or a folder")
    parser.add_argument("-f", "--format", choices=FORMATS, help="of the files in a folder (default: npz)")
    parser.add_argument("--overwrite", action="store_true", help="replace files that refimpl did not write")
    add_model_arguments(parser)
    group = parser.add_argument_group("states")
    group.add_argument("--layers", type=layer_list, help="such as 6, 0,4-8 or all (default: -1, the last)")
    group.add_argument("--normalize", choices=("l2", "learned"), help="each frame, before pooling")
    group.add_argument("--overlap", type=float, metavar="SECONDS", help="audio: average overlapping windows")
    group = parser.add_argument_group("pooling (default: a row for each frame)")
    pooling = group.add_mutually_exclusive_group()
    pooling.add_argument("--pool", choices=("mean",), help="one row for the whole input")
    pooling.add_argument("--bins", type=float, metavar="SECONDS", help="a row for each bin")
    pooling.add_argument("--intervals", metavar="FILE", help="table, TextGrid, JSON or SRT; may use {stem}")
    group.add_argument("--tier", metavar="NAME", help="of a TextGrid or transcript (default: words)")
    add_window_arguments(parser)


def output_folder(args: argparse.Namespace, inputs: Sequence[Any], several: bool) -> Any:
    """The `Outputs` of the folder that -o names, or None if it names a file."""
    from ..archive import Outputs

    suffix = Path(args.output).suffix[1:].lower()
    if not suffix[:1].isalpha() or os.path.isdir(args.output) or args.output.endswith(("/", os.sep)):
        return Outputs(inputs, Path(args.output))
    if several:
        raise InputError(f"{args.output}: several inputs need a folder, not one file")
    suffixes = [f".{name}" for name in ([args.format] if args.format else FORMATS)]
    check_output(args.output, suffixes, *args.inputs, args.intervals, overwrite=args.overwrite)
    return None


def run(args: argparse.Namespace) -> int:
    from ..archive import gather
    from ..embedding.intervals import as_intervals
    from ..progress import counting

    options = given(args, "layers", "normalize", "overlap", "pool", "bins", "tier")
    failures = []

    def fail(error: Exception) -> None:
        failures.append(error)
        note(describe(error))

    if not (inputs := gather(args.inputs, fail)):  # before the wait for the model
        return 1
    if args.intervals and "{stem}" not in args.intervals:
        options["intervals"] = as_intervals(args.intervals, args.tier)
    several = len(inputs) + len(failures) > 1
    folder, model = output_folder(args, inputs, several), load_model(args)
    if several:
        options["progress"] = args.progress and None  # the bar counts files
    with counting(len(inputs), "files", several and args.progress) as reach:
        for done, item in enumerate(inputs, 1):
            source = item.path
            path = folder.target(item, args.format or "npz", args.overwrite) if folder else args.output
            table = args.intervals and args.intervals.replace("{stem}", Path(source).stem)
            if table != args.intervals:
                options["intervals"] = table
            try:
                model.save_embeddings(source, path, **options)
                if folder:
                    folder.record(item, path)
            except InputError as error:
                if not str(error).startswith((source, table or source)):
                    raise  # no file is named: the fault is in an option, and the same for all of them
                fail(error)
            reach(done)
    return 1 if failures else 0
