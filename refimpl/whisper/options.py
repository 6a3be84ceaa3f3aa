"""The options of Whisper's `transcribe`. docs/whisper.md describes them."""

import sys
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from ..errors import InputError
from ..transcription.options import checked

OFF: dict[str, Any] = {"suppress_tokens": (), "max_initial_timestamp": 30.0}  # what None stands for
OFF |= dict.fromkeys(["compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"])


@dataclass(frozen=True)
class Options:
    language: str | None = None
    task: str = "transcribe"
    vad: bool = True
    sequential: bool = False
    padding: str | None = None
    temperature: tuple[float, ...] = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    beam_size: int | None = None
    best_of: int | None = None
    patience: float | None = None
    length_penalty: float | None = None
    sample_len: int | None = None
    initial_prompt: str | None = None
    carry_initial_prompt: bool = True
    hotwords: str | None = None
    prefix: str | None = None
    condition_on_previous_text: bool | None = None
    suppress_tokens: tuple[int, ...] = (-1,)
    suppress_blank: bool = True
    without_timestamps: bool = False
    max_initial_timestamp: float = 1.0
    compression_ratio_threshold: float | None = 2.4
    logprob_threshold: float | None = -1.0
    no_speech_threshold: float | None = 0.6
    word_timestamps: bool = False
    prepend_punctuations: str = "\"'“¿([{-"
    append_punctuations: str = "\"'.。,，!！?？:：”)]}、"
    clip_timestamps: tuple[float, ...] = ()
    hallucination_silence_threshold: float | None = None
    fp16: bool = True
    batch_size: int | None = None
    seed: int = 0
    sample_rate: int = 16000

    @property
    def num_rows(self) -> int:
        """The most rows of a batch that one window takes."""
        return max((self.best_of if hot else self.beam_size) or 1 for hot in self.temperature)

    @property
    def clips(self) -> list[tuple[int, int]]:
        """The ranges of frames to transcribe. The last may be open."""
        edges = [round(100 * time) for time in self.clip_timestamps] or [0]
        return list(zip(edges[::2], [*edges[1::2], sys.maxsize]))


def whisper_options(**given: Any) -> Options:
    """None turns a limit or `suppress_tokens` off, and leaves any other option at its default."""
    known = [*Options.__annotations__, "prompt"]
    if unknown := [name for name in given if name not in known]:
        near = get_close_matches(unknown[0], known, 1)
        raise InputError(f"unknown option {unknown[0]}" + (f"; did you mean {near[0]}?" if near else ""))
    values = {name: OFF[name] for name in given if name in OFF} | checked(given)
    if "prompt" in values:  # its name in openai-whisper's DecodingOptions
        values.setdefault("initial_prompt", values.pop("prompt"))
    if "patience" in values:  # openai-whisper's command has 5 beams by default
        values.setdefault("beam_size", 5)
    if values.get("sequential"):
        values.setdefault("carry_initial_prompt", False)
    if "hallucination_silence_threshold" in values:
        values["word_timestamps"] = True  # it works on them
    return Options(**values)
