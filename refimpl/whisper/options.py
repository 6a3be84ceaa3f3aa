"""The options of Whisper's `transcribe`. docs/whisper.md describes them, and api/options.py checks them."""

from dataclasses import dataclass

# openai-whisper's defaults, where ours differ.
SEQUENTIAL = {"padding": "mel", "carry_initial_prompt": False}


@dataclass(frozen=True)
class Options:
    language: str | None = None
    task: str = "transcribe"
    sequential: bool = False
    padding: str = "audio"
    temperature: tuple[float, ...] = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    beam_size: int | None = None
    best_of: int | None = None
    patience: float | None = None
    length_penalty: float | None = None
    initial_prompt: str | None = None
    carry_initial_prompt: bool = True
    hotwords: str | None = None
    condition_on_previous_text: bool = True
    suppress_tokens: tuple[int, ...] = (-1,)
    compression_ratio_threshold: float | None = 2.4
    logprob_threshold: float | None = -1.0
    no_speech_threshold: float | None = 0.6
    word_timestamps: bool = False
    prepend_punctuations: str = "\"'“¿([{-"
    append_punctuations: str = "\"'.。,，!！?？:：”)]}、"
    clip_timestamps: tuple[float, ...] = ()
    hallucination_silence_threshold: float | None = None
    batch_size: int | None = None
    seed: int = 0
    sample_rate: int = 16000

    @property
    def width(self) -> int:
        """The most rows that one window takes."""
        return max((self.best_of if hot else self.beam_size) or 1 for hot in self.temperature)
