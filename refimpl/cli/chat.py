"""`refimpl chat`."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from ..errors import InputError
from ..output import printable
from .common import SAMPLING, add_model_arguments, add_sampling_arguments, given, load_model, note

EXAMPLES = """  refimpl chat meeting.mp3 -p "What was decided?"
  refimpl chat a.wav b.wav -p "Is this one speaker?" -p "Why?"
  refimpl chat lecture.m4a        # ask line by line; "/audio FILE" adds a clip, Ctrl-D ends
  refimpl chat -p "What is a formant?" --system "Be brief." """.rstrip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", nargs="*", metavar="AUDIO", help="clips for the first turn")
    turn = "a turn; repeat it for more. Without it, turns come from the terminal, or one from a pipe"
    parser.add_argument("-p", "--prompt", action="append", metavar="TEXT", help=turn)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt, for a conversation with no audio")
    add_sampling_arguments(parser, "default: to the end of the context")
    add_model_arguments(parser, "voxtral-mini")


def run(args: argparse.Namespace) -> None:
    from ..checks import number, whole

    # All that can be refused is refused before gigabytes are loaded.
    if args.system is not None and args.audio:
        raise InputError("Voxtral takes no system prompt with audio; put its text in --prompt")
    options = given(args, *SAMPLING)
    number("temperature", options.get("temperature", 0), 0)
    number("top_p", options.get("top_p", 0), 0, 1)
    for name, least in (("max_new_tokens", 1), ("top_k", 1), ("seed", 0)):
        whole(name, options.get(name, least), least)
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
                reply = model.chat([*messages, asked], stream=True, **options)
                messages += [asked, answer(reply, interactive)]
        except InputError as error:
            if not interactive:
                raise
            note(str(error))  # the conversation so far is worth keeping


def clip(path: str) -> dict[str, Any]:
    from ..voxtral.clips import read_samples
    from ..voxtral.model import TRAINED_CONTEXT

    return {"type": "audio", "audio": read_samples(path, 16000, TRAINED_CONTEXT)}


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
            print(printable(piece, keep="\n\t"), end="", flush=True)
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
