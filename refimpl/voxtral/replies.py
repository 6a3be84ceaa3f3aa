"""What `chat` gives back."""

import codecs
import json
import secrets
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from ..engine import Job
from .tekken import Tekken


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]  # without the stop token
    finish_reason: Literal["stop", "length"]  # "length": cut by max_new_tokens or the end of the context
    prompt_tokens: int
    cached_tokens: int = 0  # how many of the prompt's were not read again
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """To append to the conversation."""
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return {"role": "assistant", "content": self.text, **calls}

    def __str__(self) -> str:
        return self.text


def before_tool_calls(tekken: Tekken, tokens: list[int]) -> list[int]:
    marker = tekken.control("[TOOL_CALLS]")
    return tokens[: tokens.index(marker)] if marker in tokens else tokens


def as_openai(call: dict[str, Any]) -> dict[str, Any]:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": str(call.get("id") or secrets.token_hex(5)[:9]), "type": "function", "function": function}


def read_calls(text: str) -> list[dict[str, Any]]:
    """Calls that are cut short or malformed give none."""
    try:
        return [as_openai(call) for call in json.loads(text)]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return []


def reply_from(tekken: Tekken, job: Job) -> Reply:
    best, prompt_tokens, cached_tokens = job.best, len(job.request.prompt), job.request.num_cached
    said = before_tool_calls(tekken, best.tokens)
    calls = read_calls(tekken.decode(best.tokens[len(said) :]))
    text = tekken.decode(said if calls else best.tokens)  # what cannot be read as calls is kept as text
    return Reply(text, best.tokens, "stop" if best.stopped else "length", prompt_tokens, cached_tokens, calls)


class Stream(Iterator[str]):
    """A reply's text, piece by piece. The pieces join to `reply.text`."""

    def __init__(self, tekken: Tekken, steps: Iterator[Job]):
        self.done: list[Reply] = []
        self.pieces = pieces(tekken, steps, self.done)

    def __next__(self) -> str:
        return next(self.pieces)

    def close(self) -> None:
        self.pieces.close()

    @property
    def reply(self) -> Reply:
        """The whole reply. What has not been generated yet is generated now."""
        for _ in self:
            pass
        if not self.done:
            raise ValueError("the stream was closed before its reply was complete")
        return self.done[0]


def pieces(tekken: Tekken, steps: Iterator[Job], done: list[Reply]) -> Generator[str, None, None]:
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # a character may span several tokens
    fed = shown = 0
    for job in steps:
        said = before_tool_calls(tekken, job.best.tokens[:])
        text = utf8.decode(tekken.to_bytes(said[fed:]))
        fed, shown = max(fed, len(said)), shown + len(text)
        if text:
            yield text
    done.append(reply_from(tekken, job))
    if rest := done[0].text[shown:]:
        yield rest
