"""`refimpl chat`."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from ..errors import InputError
from . import note
from .common import add_model_arguments, load_model

EXAMPLES = """  refimpl chat meeting.mp3 -p "What was decided?"
  refimpl chat a.wav b.wav -p "Is this one speaker?" -p "Why?"
  refimpl chat lecture.m4a        # ask line by line; "/audio FILE" adds a clip, Ctrl-D ends
  refimpl chat -p "What is a formant?" --system "Be brief." """.rstrip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", nargs="*", metavar="AUDIO", help="clips for the first turn")
    parser.add_argument(
        "-p",
        "--prompt",
        action="append",
        metavar="TEXT",
        help="a turn; repeat it for more. Without it, turns come from the terminal, or one from a pipe",
    )
    parser.add_argument("--system", metavar="TEXT", help="a system prompt, for a conversation with no audio")
    parser.add_argument(
        "--max-new-tokens", type=int, metavar="N", help="(default: to the end of the context)"
    )
    parser.add_argument("--temperature", type=float, default=0.0, help="(default: 0, greedy)")
    parser.add_argument("--top-k", type=int, metavar="K")
    parser.add_argument("--top-p", type=float, metavar="P")
    parser.add_argument("--seed", type=int)
    add_model_arguments(parser, "voxtral-mini")


def run(args: argparse.Namespace) -> None:
    from ..checks import number, whole

    # All that can be refused is refused before gigabytes are loaded.
    if args.system is not None and args.audio:
        raise InputError("Voxtral takes no system prompt with audio; put its text in --prompt")
    options = {
        name: getattr(args, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
    }
    number("temperature", args.temperature, 0)
    number("top_p", args.top_p or 0, 0, 1)
    for name, least in (("max_new_tokens", 1), ("top_k", 1), ("seed", 0)):
        whole(name, least if options[name] is None else options[name], least)
    clips = [clip(path) for path in args.audio]
    interactive = not args.prompt and sys.stdin.isatty()
    turns = typed() if interactive else args.prompt or [sys.stdin.read().strip()]
    if turns == [""] and not clips:
        raise InputError("nothing to answer: give audio, --prompt, or text on standard input")

    model = load_model(args, "chat")
    _ = model.tokenizer  # a folder without one is refused now, not at every turn
    messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    for text in turns:
        try:
            if interactive and text.startswith("/audio "):
                clips.append(clip(text.removeprefix("/audio ").strip()))
            elif text or clips:
                asked, clips = {"role": "user", "content": [*clips, text]}, []
                messages += [
                    asked,
                    answer(model.chat([*messages, asked], stream=True, **options), interactive),
                ]
        except InputError as error:
            if not interactive:
                raise
            note(str(error))  # the conversation so far is worth keeping


def clip(path: str) -> dict[str, Any]:
    from ..audio import SAMPLE_RATE, Recording
    from ..voxtral.model import TRAINED_CONTEXT

    with Recording(path) as recording:
        minutes, most = len(recording) / SAMPLE_RATE / 60, TRAINED_CONTEXT // 375 / 2
        if not minutes:
            raise InputError(f"{path}: the audio is empty")
        if minutes > most:
            raise InputError(f"{path}: {minutes:.1f} minutes do not fit in the context, which holds {most:g}")
        return {"type": "audio", "audio": recording.whole()}


def typed() -> Iterator[str]:
    print('Ask away. "/audio FILE" adds a clip, Ctrl-C stops a reply, and Ctrl-D ends.', file=sys.stderr)
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            print(file=sys.stderr)
            return
        yield line.strip()


def answer(stream: Any, interactive: bool) -> dict[str, str]:
    """Prints a reply as it comes, and returns it as a message."""
    said = ""
    try:
        for piece in stream:
            said += piece
            print(piece, end="", flush=True)
    except KeyboardInterrupt:
        stream.close()
        print()
        if not interactive:
            raise
    else:
        print(flush=True)
        if stream.reply.finish_reason == "length":
            note(f"warning: the reply was cut at the token limit, after {len(stream.reply.tokens)} tokens")
    return {"role": "assistant", "content": said}
