"""The options of Whisper's `transcribe`. docs/whisper.md describes them, and checks.py checks them."""

import sys
from dataclasses import dataclass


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
