"""Reads messages as transformers, mistral-common and the OpenAI API write them."""

import base64
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlparse

from ..errors import InputError

ROLES = ("system", "user", "assistant", "tool")
AUDIO_KEYS = ("audio", "path", "url", "base64", "input_audio", "audio_url")
ReadAudio = Callable[[Any, Any], Any]  # takes a clip and its sample rate, or None


@dataclass
class Turn:
    role: str
    parts: list[Any] = field(default_factory=list)  # texts, and what `read_audio` made of each clip
    calls: list[dict[str, Any]] = field(default_factory=list)  # an assistant's function calls
    call_id: str = ""  # the call that a tool's turn answers
    prefix: bool = False  # an assistant's opening words, for the model to continue


def read_turns(messages: Any, read_audio: ReadAudio) -> list[Turn]:
    """Neighbouring messages of one speaker become one turn."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one {'role': ..., 'content': ...}")
    turns: list[Turn] = []
    for index, message in enumerate(messages):
        try:
            if turns and turns[-1].prefix:
                raise InputError("nothing may follow a message with 'prefix'")
            add_message(turns, fields(message, "a message"), read_audio)
        except InputError as error:
            raise InputError(f"message {index}: {error}") from error
    if turns[-1].role == "assistant" and not turns[-1].prefix:
        raise InputError("the last message is the assistant's; to continue it, give it 'prefix': True")
    has_audio = any(not isinstance(part, str) for turn in turns for part in turn.parts)
    if has_audio and any(turn.role == "system" for turn in turns):
        raise InputError("Voxtral takes no system prompt with audio; put its text in the user's message")
    return turns


def add_message(turns: list[Turn], message: Mapping[str, Any], read_audio: ReadAudio) -> None:
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise InputError(f"role must be one of {', '.join(ROLES)}, not {role!r}")
    if content is None and role != "assistant":
        raise InputError("it has no content")
    if not turns or turns[-1].role != role or role in ("system", "tool"):
        turns.append(Turn(role))
    turn = turns[-1]
    for item in content if isinstance(content, list | tuple) else [""] if content is None else [content]:
        part = {"type": "text", "text": item} if isinstance(item, str) else fields(item, "a part of content")
        if part.get("type") != "text":
            source = audio_of(part)
            if role != "user":
                raise InputError(f"only the user's messages may hold audio, not the {role}'s")
            turn.parts.append(read_audio(source, part.get("sampling_rate", part.get("sample_rate"))))
        elif text := string(part, "text"):
            follows_text = turn.parts and isinstance(turn.parts[-1], str)
            turn.parts.append(f"{turn.parts.pop()}\n\n{text}" if follows_text else text)
    if role == "assistant":
        turn.calls += map(read_call, message.get("tool_calls") or ())
        turn.prefix = bool(message.get("prefix"))
    elif role == "tool":
        turn.call_id = string(message, "tool_call_id")


def fields(value: Any, what: str) -> Mapping[str, Any]:
    value = value.model_dump() if hasattr(value, "model_dump") else value  # mistral-common's classes
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a dict, not {type(value).__name__}")
    return value


def string(record: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := record.get(key), str):
        raise InputError(f"{key!r} must be a string, not {type(value).__name__}")
    return value


def audio_of(part: Mapping[str, Any]) -> Any:
    """A path, bytes, a file object or an array."""
    if part.get("type") not in ("audio", "input_audio", "audio_url"):
        raise InputError(f"content of type {part.get('type')!r} is not supported; use text or audio")
    if len(keys := [key for key in AUDIO_KEYS if part.get(key) is not None]) != 1:
        raise InputError("an audio part needs exactly one of 'path', 'audio', 'url' and 'base64'")
    key, value = keys[0], part[keys[0]]
    if isinstance(value, Mapping) and key in ("input_audio", "audio_url"):
        value = value.get("data", value.get("url"))
    if not isinstance(value, str) and key != "base64":
        return value
    value = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    if value.startswith(("http://", "https://")):
        raise InputError(f"{value}: audio is not downloaded; save it, and give its path")
    if value.startswith("file://"):
        return unquote(urlparse(value).path)
    bare = key == "audio_url" and len(value) > 255 and not os.path.exists(value)
    if key not in ("base64", "input_audio") and not value.startswith("data:") and not bare:
        return value
    try:
        return base64.b64decode("".join(value.rpartition(",")[2].split()), validate=True)
    except ValueError as error:
        raise InputError(f"the audio is not valid base64 ({error})") from error


def read_call(call: Any) -> dict[str, Any]:
    call = fields(call, "a tool call")
    function = fields(call.get("function"), "a tool call's 'function'")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = function["arguments"]
    return {"name": string(function, "name"), "arguments": arguments, "id": string(call, "id")}


def read_tool(tool: Any) -> dict[str, Any]:
    """The order of the keys is part of the prompt."""
    function = fields(fields(tool, "a tool").get("function"), "a tool's 'function'")
    about = {"description": function.get("description") or "", "parameters": function.get("parameters") or {}}
    return {"type": "function", "function": {"name": string(function, "name"), **about}}
