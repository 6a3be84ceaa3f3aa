"""`refimpl trace`."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError
from .common import add_cache_argument, note

if TYPE_CHECKING:
    from ..model import Tokens

EXAMPLES = """  refimpl trace --model tiny talk.wav -o trace.safetensors
  refimpl trace --model tiny talk.wav --tokens 50258,50259 --only 'model.decoder.*' -o decoder.safetensors
  refimpl trace --model FOLDER --tokens tokens.npy -o auristream.safetensors"""


def add_reference_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("-m", "--model", required=True, help="a folder, a hub name, or a size such as tiny")
    group.add_argument("--backend", choices=["numpy"], help="always numpy, the reference")
    add_cache_argument(group)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    audio = parser.add_mutually_exclusive_group()
    audio.add_argument("recording", nargs="?", metavar="AUDIO", help="a recording (Whisper, Voxtral)")
    audio.add_argument("--audio", help="the same, as an option")
    parser.add_argument(
        "--tokens",
        nargs="+",
        metavar="IDS",
        help="ids, or a .npy file (default: Whisper's own first tokens; Voxtral's request to transcribe)",
    )
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the safetensors file to write")
    parser.add_argument(
        "--only", action="append", metavar="GLOB", help="keep the names that match; may be given again"
    )
    parser.add_argument("--precision", "--dtype", default="float32", help="float64, or as for compare")
    add_reference_arguments(parser)


def tokens_from(words: list[str]) -> "Tokens":
    from ..auristream.tokens import read_tokens

    text = " ".join(words)
    if re.fullmatch(r"\[?[\s,]*(-?\d+\b[\s,]*)*\]?", text):
        return [int(word) for word in re.findall(r"-?\d+", text)]
    if len(words) > 1:
        raise InputError(f"--tokens: expected whole numbers or one file, not {text[:40]!r}")
    return read_tokens(text)


def run(args: argparse.Namespace) -> None:
    from ..porting.api import trace

    audio, output = args.recording or args.audio, Path(args.output)
    if output.resolve() in [Path(name).resolve() for name in (audio, *(args.tokens or ())[:1]) if name]:
        raise InputError(f"{output}: the trace would overwrite its own input")
    tokens = tokens_from(args.tokens) if args.tokens else None
    options = {"only": args.only or "*", "precision": args.precision, "cache_dir": args.model_dir}
    tensors = trace(args.model, audio, tokens, output, **options)
    note(f"{output}: {len(tensors)} tensors, {output.stat().st_size / 1e6:.1f} MB")
