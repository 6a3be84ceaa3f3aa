"""/v1/chat/completions. The model also takes paths and URLs in messages, so no part reaches it unchecked."""

import base64
import time
from contextlib import closing
from typing import Any, Literal

from pydantic import AliasPath, BaseModel, Field, model_validator

from ..audio import SAMPLE_RATE, Recording
from .call import ApiError, Body, Call

MAX_AUDIO = 45 * 60  # seconds in one conversation, which is more than a context holds
NEUTRAL: dict[str, Any] = {"n": 1, "stop": [], "modalities": ["text"], "response_format": {"type": "text"}}
NEUTRAL |= dict.fromkeys(["frequency_penalty", "presence_penalty", "logprobs", "store"], 0)


class Part(BaseModel):
    type: Literal["text", "input_audio"]
    text: str = ""
    data: str = Field("", validation_alias=AliasPath("input_audio", "data"))


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] | str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class ChatRequest(BaseModel, extra="forbid"):
    model: str
    messages: list[Message]
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: dict[str, bool] = {}
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    user: str = ""

    @model_validator(mode="before")
    @classmethod
    def without_defaults(cls, body: Any) -> Any:
        """Clients send options that they do not use as null, or with the value that changes nothing."""
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value not in (None, NEUTRAL.get(name))}


def conversation(messages: list[Message], seconds: float) -> list[dict[str, Any]]:
    """Each clip becomes an array. Beside audio the model takes no system prompt, so the user says it."""
    lengths = list[float]()

    def read(part: Part) -> Any:
        if part.type == "text":
            return part.text
        try:
            data = base64.b64decode(part.data.rpartition(",")[2])
        except ValueError as error:
            raise ApiError(400, "input_audio.data must be base64", "messages") from error
        with Recording(data, max_duration=min(seconds, MAX_AUDIO)) as recording:
            lengths.append(max(len(recording) / SAMPLE_RATE, 30))  # a short clip is padded
            if sum(lengths) > MAX_AUDIO:
                raise ApiError(413, "the audio does not fit in the context", "messages", "audio_too_long")
            return {"type": "audio", "audio": recording.whole()}

    contents = [list(map(read, m.content)) if isinstance(m.content, list) else m.content for m in messages]
    roles = dict.fromkeys(["system", "developer"], "user" if lengths else "system")
    return [dict(m, role=roles.get(m.role, m.role), content=c) for m, c in zip(messages, contents)]


def complete_chat(call: Call, model: Any, given: ChatRequest, seconds: float) -> Body:
    if not hasattr(model, "chat"):
        raise ApiError(400, "this model cannot chat; use /v1/audio/transcriptions", "model")
    head = {"id": f"chatcmpl-{call.name}", "created": int(time.time()), "model": given.model}

    def emit(delta: dict[str, Any] | None, reason: str | None = None, **extra: Any) -> None:
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": reason}]
        chunk = head | {"object": "chat.completion.chunk", "choices": choices, **extra}
        call.emit(chunk if given.stream else None)

    options = given.model_dump(include={"temperature", "top_p", "seed", "tools"}, exclude_none=True)
    options |= {"tools": None} if given.tool_choice == "none" else {}
    most = given.max_tokens if given.max_completion_tokens is None else given.max_completion_tokens
    with closing(model.chat(conversation(given.messages, seconds), most, stream=True, **options)) as stream:
        emit({"role": "assistant", "content": ""})
        for piece in stream:
            emit({"content": piece})
        reply = stream.reply
    reason = "tool_calls" if reply.tool_calls else reply.finish_reason
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": len(reply.tokens)}
    usage["total_tokens"] = sum(usage.values())
    if not given.stream:
        choices = [{"index": 0, "message": reply.message, "finish_reason": reason}]
        return dict(head, object="chat.completion", choices=choices, usage=usage, warnings=call.warnings)
    if reply.tool_calls:
        emit({"tool_calls": [{"index": i, **item} for i, item in enumerate(reply.tool_calls)]})
    emit({}, reason, warnings=call.warnings)
    if given.stream_options.get("include_usage"):
        emit(None, usage=usage)
    return "[DONE]"
