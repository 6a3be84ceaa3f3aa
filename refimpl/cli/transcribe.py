"""`refimpl transcribe`: its flags. Those of openai-whisper work as it spells them, and with hyphens."""

import argparse
import gc
import os
import sys
from collections.abc import Callable
from typing import Any

from ..errors import InputError
from ..formats import FORMATS
from .common import add_model_arguments

EXAMPLES = """\
  refimpl transcribe talk.mp3
  refimpl transcribe film.mkv -o film.srt
  refimpl transcribe archive/ -f all -o transcripts --skip-existing
  cat talk.ogg | refimpl transcribe - --model small --language de -f json

A switch stands alone or takes True or False. Flags may be spelt with underscores."""
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Switch(argparse.Action):
    """`--flag`, `--flag True` or `--flag False`. Whatever else follows it is an input."""

    def __call__(self, parser: Any, args: argparse.Namespace, values: Any, option: Any = None) -> None:
        word = values[0] if values else ""
        is_input = word.lower() not in ("true", "false") and os.path.exists(word)  # a folder called 1
        given = word.isalnum() and not is_input
        if given and word.lower() not in TRUTH:
            parser.error(f"argument {option}: {word} is not True, False or a file")
        setattr(args, self.dest, TRUTH[word.lower()] if given else True)
        args.audio = [*(args.audio or []), *values[given:]]


def optional(kind: type[int | float]) -> Callable[[str], float | None]:
    def number(text: str) -> float | None:  # argparse's error says "invalid number value"
        return None if text == "None" else kind(text)

    return number


# Each flag with its type, or its choices, and its help.
OUTPUT: dict[str, tuple[Any, str]] = {
    "skip_existing": (bool, "with -o: leave out inputs whose outputs are there, to resume a run"),
    "overwrite": (bool, "replace files that were edited, are read-only, or that refimpl did not write"),
    "verbose": (bool, "show segments and finished files on standard error (default: True)"),
    "progress": (bool, "show a progress bar (default: for long work in a terminal)"),
}
LAYOUT: dict[str, tuple[Any, str]] = {
    "max_line_width": (int, "most columns in a line (default: 42)"),
    "max_line_count": (int, "most lines in a cue (default: 2)"),
    "max_words_per_line": (int, "most words in a line"),
    "highlight_words": (bool, "underline each word as it is spoken"),
    "cue_per_segment": (bool, "lay out cues as openai-whisper does (default: only with --sequential)"),
}
DECODING: dict[str, tuple[Any, str]] = {
    "language": (str, "a code or a name, such as de or German (default: detect it)"),
    "task": (("transcribe", "translate"), "translate gives English"),
    "word_timestamps": (bool, "time each word (default: only for srt and vtt)"),
    "without_timestamps": (bool, "give one segment for each window"),
    "vad": (bool, "find speech with the voice detector (default: True; --no-vad turns it off)"),
    "initial_prompt": (str, "text that sets the style and spelling"),
    "carry_initial_prompt": (bool, "give it to every window (default: True, unless --sequential)"),
    "hotwords": (str, "names and terms to expect"),
    "clip_timestamps": (str, "start,end,start,end... in seconds; the last end may be left out"),
    "sequential": (bool, "run openai-whisper's own algorithm, one window after another"),
    "condition_on_previous_text": (bool, "prompt with the text so far (default: if --sequential or live)"),
    "padding": (("audio", "mel"), "how a short window is filled (default: mel if under 2 s or --sequential)"),
    "batch_size": (int, "windows decoded at once (default: what fits in memory)"),
    "beam_size": (int, "beams at temperature 0 (default: greedy)"),
    "patience": (float, "stop at beams x patience finished (default: 1); given alone, it uses 5 beams"),
    "length_penalty": (float, "from 0 to 1 (default: rank by mean log probability)"),
    "best_of": (int, "samples drawn above temperature 0 (default: 1)"),
    "temperature": (float, "of the first attempt (default: 0)"),
    "seed": (int, "for attempts above temperature 0 (default: 0)"),
    "compression_ratio_threshold": (float, "retry a window that is more repetitive (default: 2.4)"),
    "logprob_threshold": (float, "retry a window with a lower mean (default: -1)"),
    "no_speech_threshold": (float, "no retry for an unsure window likelier to be silent (default: 0.6)"),
    "hallucination_silence_threshold": (float, "skip silences of so many seconds around doubtful words"),
    "suppress_tokens": (str, "ids with commas between; -1 is Whisper's list of symbols (default)"),
    "suppress_blank": (bool, "forbid a window's text to be empty (default: True)"),
    "prepend_punctuations": (str, "marks that belong to the next word"),
    "append_punctuations": (str, "marks that belong to the word before"),
}
VOXTRAL: dict[str, tuple[Any, str]] = {
    "piece_seconds": (float, "the longest piece of audio, and so the longest segment"),
    "max_new_tokens": (int, "most tokens for one piece"),
}
OTHER: dict[str, tuple[Any, str]] = {
    "temperature_increment_on_fallback": (float, "added for each retry, up to 1 (default: 0.2; None: never)"),
    "fp16": (bool, "False is --dtype float32"),
    "threads": (int, "CPU threads (default: all)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s AUDIO... [--model M] [--language L] [-f FORMAT] [-o DIR] [options]"
    parser.add_argument(
        "audio", nargs="*", action="extend", metavar="AUDIO", help="files, folders, or - for standard input"
    )
    add_model_arguments(parser, required=False)
    output = parser.add_argument_group("output")
    add(output, "output_format", (*FORMATS, "all"), "default: txt", "-f")
    add(output, "output_dir", str, "a folder, or one file such as film.srt (default: standard output)", "-o")
    groups = [output, *map(parser.add_argument_group, ("subtitles", "decoding", "Voxtral only"))]
    for group, flags in zip(groups, (OUTPUT, LAYOUT, DECODING | OTHER, VOXTRAL)):
        for name, (kind, summary) in flags.items():
            add(group, name, kind, summary)
    parser.add_argument("--no-vad", "--no_vad", dest="vad", action="store_false", default=argparse.SUPPRESS)
    parser.add_argument("--live", action="store_true", help="with -: print each segment as it is spoken")
    parser.add_argument("--raw", action="store_true", help="with --live: the bytes are 16 kHz mono s16le")
    parser.set_defaults(output_format=None, output_dir=None, skip_existing=False, overwrite=False)
    parser.set_defaults(verbose=True, progress=None, fp16=True, threads=None, refuse=parser.error)


def add(group: argparse._ActionsContainer, name: str, kind: Any, summary: str, *short: str) -> None:
    how: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}  # the model has its own defaults
    if kind is bool:
        how |= {"action": Switch, "nargs": "*", "metavar": "BOOL"}
    elif isinstance(kind, tuple):
        how |= {"choices": kind}
    elif kind is str:
        how |= {"metavar": "DIR" if name.endswith("_dir") else "TEXT"}
    else:
        how |= {"type": optional(kind), "metavar": "N" if kind is int else "X"}
    group.add_argument(*short, "--" + name.replace("_", "-"), help=summary, **how)
    if "_" in name:
        group.add_argument("--" + name, help=argparse.SUPPRESS, **how)


def run(args: argparse.Namespace) -> int:
    gc.set_threshold(20_000)  # a transcription makes few cycles, and looking for them slows the imports
    from threadpoolctl import threadpool_limits

    from ..checks import whole
    from ..transcription.options import checked
    from .live import LiveRun
    from .transcribing import Run

    if not args.audio:
        args.refuse("give an audio file, a folder, or - for standard input")
    if "-" in args.audio and sys.stdin.isatty():
        raise InputError("-: standard input is a terminal; pipe audio into it")
    given = vars(args)
    options, layout = ({k: given[k] for k in flags if k in given} for flags in (DECODING | VOXTRAL, LAYOUT))
    checked(options)
    if layout.get("highlight_words") and options.get("word_timestamps") is False:
        raise InputError("--highlight-words cannot go with --word-timestamps False")
    if args.threads:
        threadpool_limits(whole("threads", args.threads, 0))
    return (LiveRun if args.live or args.raw else Run)(args, options, layout).all()
