"""Options and checks that subcommands share."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError, RefimplError
from ..output import is_read_only, printable

EXPECTED = RefimplError, OSError, MemoryError
SAMPLING = "max_new_tokens", "temperature", "top_k", "top_p", "seed"


def note(message: str) -> None:
    """Errors, warnings and notes all pass here, so each is one line that a terminal will not act on."""
    print(f"refimpl: {printable(message)}", file=sys.stderr)


def describe(error: Exception) -> str:
    if not isinstance(error, EXPECTED):
        places = (f" at {p.filename}:{p.lineno}" for p in traceback.extract_tb(error.__traceback__)[-1:])
        return f"unexpected {type(error).__name__}{''.join(places)}: {error}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"out of memory. {error}".strip() if isinstance(error, MemoryError) else str(error)


def add_model_arguments(
    parser: argparse.ArgumentParser, default: str | None = None, required: bool = True
) -> None:
    group = parser.add_argument_group("model")
    names = "a folder, a hub name, or a size such as base or turbo" + f" (default: {default})" * bool(default)
    group.add_argument("-m", "--model", default=default, required=required and not default, help=names)
    add_backend_arguments(group)
    add_cache_argument(group)


def add_cache_argument(group: argparse._ActionsContainer) -> None:
    group.add_argument("--model-dir", "--model_dir", metavar="DIR", help="where downloads are kept")


def add_backend_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--backend", "--device", default="auto", help="auto (default), cpu, cuda, cuda:N, numpy or cupy"
    )
    group.add_argument("--dtype", help="float64, float32, float16, bfloat16, int8 or fp8")


def load_model(args: argparse.Namespace, needs: str | None = None) -> Any:
    """`needs` is the method that the subcommand will call."""
    from ..families import load

    model = load(args.model, args.backend, args.dtype, cache_dir=args.model_dir)
    if needs and not hasattr(model, needs):
        raise InputError(f"{args.model}: `refimpl {args.command}` does not work with {model.family} models")
    return model


def add_sampling_arguments(parser: argparse.ArgumentParser, length: str) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument("-n", "--max-new-tokens", type=int, metavar="N", help=length)
    group.add_argument("--temperature", type=float, metavar="X", help="default: 0, the likeliest token")
    group.add_argument("--top-k", type=int, metavar="N", help="draw from the N likeliest tokens")
    group.add_argument("--top-p", type=float, metavar="X", help="draw from the likeliest, up to this mass")
    group.add_argument("--seed", type=int, metavar="N", help="default: a new one for each run")


def add_window_arguments(parser: argparse.ArgumentParser) -> None:
    def length(text: str) -> float:
        return int(text) if text.isdecimal() else float(text)

    group = parser.add_argument_group("trailing windows, in tokens for tokens and in seconds for audio")
    group.add_argument(
        "--window", type=length, metavar="N", help="context (default: 4096 tokens; audio: off)"
    )
    group.add_argument("--hop", type=length, metavar="N", help="between windows (default: half a window)")
    parser.add_argument(
        "--progress", action=argparse.BooleanOptionalAction, help="default: for long work in a terminal"
    )


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of `names` and of the window flags that were given. The model has its own defaults."""
    names += ("window", "hop", "progress")
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def check_output(
    path: str | None, suffixes: Sequence[str], *others: str | None, overwrite: bool = False
) -> None:
    """`others` are the command's other files, which must not be overwritten."""
    if path is None:
        return
    if Path(path).suffix.lower() not in suffixes or os.path.isdir(path):
        raise InputError(f"{path}: the output must be a file that ends in {' or '.join(suffixes)}")
    if os.path.realpath(path) in [os.path.realpath(other) for other in others if other]:
        raise InputError(f"{path}: this file is given twice, and would be overwritten")
    if is_read_only(path) and not overwrite:
        raise InputError(f"{path}: this file is read-only")
