"""Voxtral's prompts, which are those of Mistral's tokenizer version 7.

<s> [INST] [BEGIN_AUDIO] [AUDIO] x 375 per 30 s  text [/INST] reply </s> [INST] text [/INST]
<s> [INST] [BEGIN_AUDIO] [AUDIO] x 375 per 30 s [/INST] lang:en [TRANSCRIBE]
"""

import json
from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from .messages import Turn
from .tekken import Tekken


def placeholders(tekken: Tekken, rows: int) -> list[int]:
    return [tekken.control("[BEGIN_AUDIO]"), *[tekken.control("[AUDIO]")] * rows]


def between(tekken: Tekken, name: str, tokens: list[int]) -> list[int]:
    return [tekken.control(f"[{name}]"), *tokens, tekken.control(f"[/{name}]")]


def as_json(tekken: Tekken, value: Any) -> list[int]:
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"tools and their arguments must be JSON ({error})") from error
    return tekken.encode(text)


def transcription_prompt(tekken: Tekken, rows: int, language: str | None) -> list[int]:
    asked = tekken.encode(f"lang:{language}") if language else []  # one string: ":n" is a token of "lang:nl"
    audio = between(tekken, "INST", placeholders(tekken, rows))
    return [tekken.control("<s>"), *audio, *asked, tekken.control("[TRANSCRIBE]")]


def chat_prompt(tekken: Tekken, turns: Sequence[Turn], tools: Sequence[dict[str, Any]] = ()) -> list[int]:
    """A part of a turn that is not text has `rows`, its number of placeholders."""
    last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=None)
    tokens = [tekken.control("<s>")]
    for i, turn in enumerate(turns):
        if tools and i == last_user:
            tokens += between(tekken, "AVAILABLE_TOOLS", as_json(tekken, tools))
        tokens += assistant_turn(tekken, turn) if turn.role == "assistant" else other_turn(tekken, turn)
    return tokens


def assistant_turn(tekken: Tekken, turn: Turn) -> list[int]:
    tokens = tekken.encode("".join(turn.parts).rstrip(" "))
    if turn.calls:
        tokens += [tekken.control("[TOOL_CALLS]"), *as_json(tekken, turn.calls)]
    return tokens if turn.prefix else [*tokens, tekken.control("</s>")]


def other_turn(tekken: Tekken, turn: Turn) -> list[int]:
    tokens: list[int] = []
    for part in turn.parts:
        tokens += tekken.encode(part) if isinstance(part, str) else placeholders(tekken, part.rows)
    if turn.role == "tool":
        result = [*tekken.encode(turn.call_id), tekken.control("[TOOL_CONTENT]"), *tokens]
        return between(tekken, "TOOL_RESULTS", result)
    return between(tekken, "INST" if turn.role == "user" else "SYSTEM_PROMPT", tokens)
