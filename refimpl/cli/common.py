"""Options and checks that subcommands share."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError


def add_model_arguments(
    parser: argparse.ArgumentParser, default: str | None = None, required: bool = True
) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m",
        "--model",
        default=default,
        required=required and default is None,
        help="a folder, a hub name, or a size such as base or turbo"
        + f" (default: {default})" * bool(default),
    )
    add_backend_arguments(group)
    add_cache_argument(group)


def add_cache_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument("--model-dir", "--model_dir", metavar="DIR", help="where downloads are kept")


def add_backend_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--backend", "--device", default="auto", help="auto (default), cpu, cuda, cuda:N, numpy or cupy"
    )
    group.add_argument("--dtype", help="float64, float32, float16, bfloat16 or int8")


def load_model(args: argparse.Namespace, needs: str | None = None) -> Any:
    """`needs` is the method that the subcommand will call."""
    from ..families import load

    model = load(args.model, args.backend, args.dtype, cache_dir=args.model_dir)
    if needs and not hasattr(model, needs):
        raise InputError(f"{args.model}: `refimpl {args.command}` does not work with {model.family} models")
    return model


def add_window_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("long inputs")
    group.add_argument(
        "--window", type=int, metavar="N", help="AuriStream: tokens of context (default: 4096)"
    )
    group.add_argument(
        "--hop", type=int, metavar="N", help="AuriStream: tokens between windows (default: half)"
    )
    group.add_argument(
        "--progress", action=argparse.BooleanOptionalAction, help="default: for long work in a terminal"
    )


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of `names` and of the window flags that were given. The model has its own defaults."""
    names += ("window", "hop", "progress")
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def check_output(path: str | None, suffixes: Sequence[str], *others: str | None) -> None:
    """`others` are the command's other files, which must not be overwritten."""
    if path is None:
        return
    if Path(path).suffix.lower() not in suffixes or os.path.isdir(path):
        raise InputError(f"{path}: the output must be a file that ends in {' or '.join(suffixes)}")
    if os.path.realpath(path) in [os.path.realpath(other) for other in others if other]:
        raise InputError(f"{path}: this file is given twice, and would be overwritten")
