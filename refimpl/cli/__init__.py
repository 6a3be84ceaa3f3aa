"""The `refimpl` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`.

A subcommand imports numpy and the models inside `run`, so that `--help` answers at once.
"""

import argparse
import atexit
import gc
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from ..output import printable
from .common import EXPECTED, describe, note

COMMANDS = {
    "transcribe": "speech to text or subtitles (Whisper, Voxtral)",
    "chat": "ask about audio (Voxtral)",
    "serve": "answer OpenAI's audio API over HTTP (Whisper, Voxtral)",
    "embed": "write hidden states, per frame or pooled (all models)",
    "score": "write each token's surprisal and entropy (AuriStream)",
    "generate": "continue a sequence of tokens (AuriStream)",
    "trace": "write every intermediate tensor of a run",
    "compare": "find the first wrong layer in a port's dump, and why",
    "vectors": "write test vectors for every op and model, for any language",
    "bench": "time a model, or random weights at a published size",
    "doctor": "report the backend and check its kernels",
}
EXAMPLES = """examples:
  refimpl transcribe talk.mp3
  refimpl transcribe film.mkv -f srt -o subtitles
  refimpl embed story.wav --model base -o story.npz
  refimpl compare my_port.safetensors --model tiny
  refimpl transcribe --help"""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = Parser(
        prog="refimpl",
        description="Whisper, Voxtral and AuriStream on numpy and CuPy.",
        epilog=EXAMPLES,
        formatter_class=layout,
    )
    if "--version" in argv[:1]:
        print("refimpl", import_module("importlib.metadata").version("refimpl"))
        parser.exit()
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, formatter_class=layout)
        if name in argv[:1]:
            module = import_module(f".{name}", __name__)
            module.add_arguments(command)
            command._negative_number_matcher = re.compile(r"-\.?\d")  # --layers -2,-1, as in Python 3.14
            command.epilog = f"examples:\n{module.EXAMPLES}"
            command.set_defaults(run=module.run)
    return parser.parse_args(argv or ["--help"])


def prepare_streams() -> None:
    """Text in and out is UTF-8 in any locale, and a stream that the caller closed is an empty one."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")


def main(argv: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # so that exiting does not search every object for cycles
    prepare_streams()
    args = parse(sys.argv[1:] if argv is None else argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        try:
            status = args.run(args) or 0
            sys.stdout.flush()
            return status
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except Exception as error:
            note(describe(error))
            return getattr(args, "failure", 1) if isinstance(error, EXPECTED) else 2
