"""A fine-tune's defaults for `transcribe`, from its generation_config.json."""

from collections.abc import Mapping
from typing import Any

from ..errors import CheckpointError, InputError
from ..transcription.languages import CODES, language_code
from .tokenizer import Controls, Tokenizer

RENAMED = {  # transformers' name for a setting, ours, and our default
    "task": ("task", "transcribe"),
    "num_beams": ("beam_size", 1),
    "condition_on_prev_tokens": ("condition_on_previous_text", True),
    "logprob_threshold": ("logprob_threshold", -1),
    "no_speech_threshold": ("no_speech_threshold", 0.6),
}


def forced_options(forced: Any, controls: Controls) -> dict[str, Any]:
    """`forced_decoder_ids` is the older way to give the language and task: [[position, id or null], ...]."""
    meanings = {i: {"language": code} for i, code in zip(controls.languages, CODES)}
    meanings |= {controls.translate: {"task": "translate"}}
    neutral = (None, controls.sot, controls.transcribe, controls.no_timestamps)
    try:
        return {key: value for _, i in forced if i not in neutral for key, value in meanings[i].items()}
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"forced_decoder_ids {forced!r} may force only a language and a task"
        ) from error


def default_options(
    generation: Mapping[str, Any], config: Mapping[str, Any], tokenizer: Tokenizer
) -> dict[str, Any]:
    """Only what differs from `transcribe`'s own defaults, so OpenAI's checkpoints give nothing."""
    controls, options = tokenizer.controls, {}
    language, task = generation.get("language"), generation.get("task")
    if language is None and task is None:
        forced = generation.get("forced_decoder_ids")
        options = forced_options(forced or config.get("forced_decoder_ids") or (), controls)
        # OpenAI's config.json forces English by mistake, and its copies inherit that.
        if options == {"language": "en"} and (not forced or generation.get("_from_model_config")):
            options = {}
    if language is not None:
        try:
            options["language"] = language_code(str(language).strip("<|>"))
        except InputError as error:
            raise CheckpointError(f"generation_config.json: {error}") from error
    for theirs, (ours, usual) in RENAMED.items():
        if generation.get(theirs) not in (None, usual):
            options[ours] = generation[theirs]
    if (listed := generation.get("suppress_tokens")) is not None:
        if not isinstance(listed, list) or any(type(i) is not int for i in listed):
            raise CheckpointError("generation_config.json: suppress_tokens must be a list of token ids")
        always = {controls.sot, *range(controls.translate, controls.no_timestamps)}
        if set(listed) - always != set(tokenizer.symbols):
            options["suppress_tokens"] = tuple(listed)
    return options
