"""Checks of Whisper's transcription options. They need no model, so the CLI runs them before loading one."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

from ..audio.samples import check_rate
from ..checks import number, whole
from ..errors import InputError
from ..transcription.languages import language_code
from .options import Options

MOST_ROWS, MOST_PATIENCE, MOST_CHARACTERS = 100, 100, 100_000  # beams or samples; of any text


def whisper_options(**given: Any) -> Options:
    """None turns a limit or `suppress_tokens` off, and leaves any other option at its default."""
    values: dict[str, Any] = {}
    for name, value in given.items():
        if name not in CHECKS:
            near = get_close_matches(name, CHECKS, 1)
            raise InputError(f"unknown option {name}" + (f"; did you mean {near[0]}?" if near else ""))
        if value is not None:
            values[name] = CHECKS[name](name, value)
        elif name.endswith("_threshold") or name in OFF:
            values[name] = OFF.get(name)
    if "prompt" in values:  # its name in openai-whisper's DecodingOptions
        values.setdefault("initial_prompt", values.pop("prompt"))
    if "patience" in values:  # openai-whisper's command has 5 beams by default
        values.setdefault("beam_size", 5)
    if values.get("sequential"):
        values.setdefault("carry_initial_prompt", False)
    if values.get("hallucination_silence_threshold") is not None:
        values["word_timestamps"] = True  # it works on them
    return Options(**values)


def one_of(*choices: Any) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise InputError(f"{name} must be {' or '.join(map(str, choices))}, not {value!r}")
        return choices[choices.index(value)]

    return check


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be text, not {type(value).__name__}")
    if len(value) > MOST_CHARACTERS:
        raise InputError(f"{name} has {len(value)} characters; the limit is {MOST_CHARACTERS}")
    return value


def rows(name: str, value: Any) -> int:
    if whole(name, value, 1) > MOST_ROWS:
        raise InputError(f"{name} must be at most {MOST_ROWS}")
    return int(value)


def phrases(name: str, value: Any) -> str:
    several = isinstance(value, list | tuple)
    return text(name, ", ".join(text(name, item) for item in value) if several else value)


def listed(name: str, value: Any, parse: Callable[[str], Any]) -> list[Any]:
    """One number, several, or several written with commas."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, Iterable) else [value]
    try:
        return [parse(part) for part in value.split(",") if part.strip()]
    except ValueError as error:
        raise InputError(f"{name} must be numbers with commas between them, not {value!r}") from error


def temperatures(name: str, value: Any) -> tuple[float, ...]:
    if not (values := listed(name, value, float)):
        raise InputError(f"{name} needs at least one value")
    return tuple(number(name, item, 0) for item in values)


def clips(name: str, value: Any) -> tuple[float, ...]:
    times = tuple(number(name, item, 0, 1e9) for item in listed(name, value, float))
    if any(a > b for a, b in pairwise(times)):
        raise InputError(f"{name} must run start, end, start, end and never go back, not {value!r}")
    return times


OFF = {"suppress_tokens": (), "max_initial_timestamp": 30.0}
CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "language": lambda _, value: None if value == "auto" else language_code(value),
    "task": one_of("transcribe", "translate"),
    "padding": one_of("audio", "mel"),
    "temperature": temperatures,
    "hotwords": phrases,
    "clip_timestamps": clips,
    "suppress_tokens": lambda name, value: tuple(whole(name, i, -1) for i in listed(name, value, int)),
    "patience": lambda name, value: number(name, value, 0.01, MOST_PATIENCE),
    "max_initial_timestamp": lambda name, value: number(name, value, 0, 30),
    "logprob_threshold": number,
    "seed": lambda name, value: whole(name, value, 0),
    "sample_rate": lambda _, value: check_rate(value),
}
for names, shared in {
    "vad sequential carry_initial_prompt condition_on_previous_text word_timestamps": one_of(True, False),
    "without_timestamps suppress_blank fp16": one_of(True, False),
    "initial_prompt prompt prefix prepend_punctuations append_punctuations": text,
    "batch_size sample_len": lambda name, value: whole(name, value, 1),
    "beam_size best_of": rows,
    "length_penalty no_speech_threshold": lambda name, value: number(name, value, 0, 1),
    "compression_ratio_threshold hallucination_silence_threshold": lambda name, value: number(name, value, 0),
}.items():
    CHECKS |= dict.fromkeys(names.split(), shared)
