"""The options of `transcribe`, each with its check. None needs a model, so the command checks them first."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal, TypedDict

from ..audio.samples import check_rate
from ..checks import number, whole
from ..errors import InputError
from .languages import language_code

MOST_ROWS, MOST_PATIENCE, MOST_CHARACTERS = 100, 100, 100_000  # beams or samples; of any text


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


def token_list(name: str, value: Any) -> tuple[int, ...]:
    return tuple(whole(name, token, -1) for token in listed(name, value, int))


Switch = Annotated[bool, one_of(True, False)]
Text = Annotated[str | None, text]
Count = Annotated[int | None, partial(whole, least=1)]
Rows = Annotated[int | None, partial(whole, least=1, most=MOST_ROWS)]
NonNegative = Annotated[float | None, partial(number, least=0)]
Fraction = Annotated[float | None, partial(number, least=0, most=1)]


class TranscribeOptions(TypedDict, total=False):
    """docs/whisper.md and docs/voxtral.md describe them, and say which model takes which."""

    language: Annotated[str | None, lambda _, value: None if value == "auto" else language_code(value)]
    task: Annotated[Literal["transcribe", "translate"], one_of("transcribe", "translate")]
    vad: Switch
    sequential: Switch
    padding: Annotated[Literal["audio", "mel"], one_of("audio", "mel")]
    temperature: Annotated[float | Sequence[float], temperatures]
    beam_size: Rows
    best_of: Rows
    patience: Annotated[float | None, partial(number, least=0.01, most=MOST_PATIENCE)]
    length_penalty: Fraction
    sample_len: Count
    initial_prompt: Text
    prompt: Text
    carry_initial_prompt: Switch
    hotwords: Annotated[str | Sequence[str] | None, phrases]
    prefix: Text
    condition_on_previous_text: Switch
    suppress_tokens: Annotated[str | Iterable[int] | None, token_list]
    suppress_blank: Switch
    without_timestamps: Switch
    max_initial_timestamp: Annotated[float | None, partial(number, least=0, most=30)]
    compression_ratio_threshold: NonNegative
    logprob_threshold: Annotated[float | None, number]
    no_speech_threshold: Fraction
    word_timestamps: Switch
    prepend_punctuations: Text
    append_punctuations: Text
    clip_timestamps: Annotated[str | Sequence[float], clips]
    hallucination_silence_threshold: NonNegative
    piece_seconds: Annotated[float | None, partial(number, least=1)]
    max_new_tokens: Count
    fp16: Switch
    batch_size: Count
    seed: Annotated[int, partial(whole, least=0)]
    sample_rate: Annotated[int, lambda _, value: check_rate(value)]
    progress: bool | None  # a bar on standard error; by default, only for long work in a terminal
    verbose: bool | None  # as in openai-whisper: True prints each segment, and False shows the bar


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not None, each as its check returns it."""
    checks = {name: TranscribeOptions.__annotations__[name].__metadata__[0] for name in given}
    return {name: checks[name](name, value) for name, value in given.items() if value is not None}
