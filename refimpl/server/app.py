"""The routes, who may use them, how many requests at once, and what a failure is answered with."""

import logging
import re
import secrets
import threading
import time
import traceback
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from pydantic import ValidationError
from starlette.formparsers import MultiPartException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from ..errors import AudioTooLongError, InputError, RefimplError
from .call import ApiError, Body, Call
from .chat import ChatRequest, complete_chat
from .transcriptions import TranscriptionRequest, transcribe

OPENAI_NAMES = "whisper-1", "gpt-transcribe", "gpt-4o-transcribe", "gpt-4o-mini-transcribe"
TASKS = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}
log = logging.getLogger("refimpl.server")


class App:
    """An ASGI application. Each request has a thread, and the model's scheduler batches their work."""

    def __init__(self, model: Any, names: list[str], flags: Namespace) -> None:
        self.model, self.flags, self.calls = model, flags, dict[str, Call]()
        self.threads = ThreadPoolExecutor(flags.max_requests)
        card = {"object": "model", "created": int(time.time()), "owned_by": "refimpl"}
        self.cards = {name: {"id": name, **card} for name in [*names, *OPENAI_NAMES]}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(scope, receive, send, self.flags.max_upload)
        try:
            status, body = 200, await self.route(call, scope["method"], scope["path"].rstrip("/"))
        except Exception as error:
            failure = api_error(error, call.name)
            status, body = failure.status, {"error": failure.fields}
        self.calls.pop(call.name, None)
        await call.finish(status, body)

    async def route(self, call: Call, method: str, path: str) -> Body:
        if path == "/health":
            return {"status": "ok", "requests": len(self.calls)}
        self.check_access(call.request)
        if (method, path) == ("GET", "/v1/models"):
            return {"object": "list", "data": list(self.cards.values())}
        if method == "GET" and path.startswith("/v1/models/"):
            return self.card(path.removeprefix("/v1/models/"))
        if method != "POST" or path not in (*TASKS, "/v1/chat/completions"):
            raise ApiError(404, f"there is no {method} {path}", code="unknown_url")
        if len(self.calls) >= self.flags.max_requests:
            raise ApiError(429, f"{len(self.calls)} requests are in progress", code="rate_limit_exceeded")
        self.calls[call.name], seconds = call, self.flags.max_duration
        if path not in TASKS:
            self.card((chat := ChatRequest.model_validate_json(await call.request.body())).model)
            return await call.run(self.threads, complete_chat, self.model, chat, seconds)
        async with call.request.form(max_files=1) as form:
            fields = {k: form.getlist(k) if "[]" in k else v for k, v in form.items() if v or "[]" in k}
            self.card((given := TranscriptionRequest.model_validate(fields)).model)
            return await call.run(self.threads, transcribe, self.model, given, TASKS[path], seconds)

    def card(self, name: str) -> dict[str, Any]:
        if name not in self.cards:
            raise ApiError(404, f"the model here is {self.flags.model}", "model", "model_not_found")
        return self.cards[name]

    def check_access(self, request: Request) -> None:
        host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
        if self.flags.api_key:
            given = request.headers.get("authorization", "").partition(" ")[2]
            if not secrets.compare_digest(given.encode("latin-1"), self.flags.api_key.encode()):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        # Any web page can post to loopback. It then sends an Origin or, by DNS rebinding, its own Host.
        elif "origin" in request.headers or not is_loopback(host):
            raise ApiError(403, "without --api-key, web pages and other host names are refused")

    def show_warning(self, message: str) -> None:
        """The audio's name comes first, since a thread also runs other requests' work."""
        names = message.partition(":")[0], threading.current_thread().name
        if call := self.calls.get(names[0]) or self.calls.get(names[1]):
            call.warnings.append(message.replace(call.name, "file"))
        log.warning("warning: %s", f"{call.name}: {call.warnings[-1]}" if call else message)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):  # a name is not looked up, since it may lead elsewhere later
        return host == "localhost" or ip_address(host).is_loopback
    return False


def api_error(error: Exception, name: str) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "body"
        cause = "this option is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        return ApiError(400, f"{place}: {cause}", place)
    message = str(error).replace(name, "file")
    if isinstance(error, AudioTooLongError):
        return ApiError(413, message, code="audio_too_long")
    if isinstance(error, InputError | MultiPartException | ClientDisconnect):
        return ApiError(400, message or "the upload was cut short")
    frame = traceback.extract_tb(error.__traceback__)[-1]  # its message could quote the request
    log.error("%s: %s at %s:%s", name, type(error).__name__, frame.filename, frame.lineno)
    return ApiError(500, message if isinstance(error, RefimplError) else f"request {name} failed")
