"""Voxtral's weights, and a plain Llama's, from transformers' names."""

from collections.abc import Mapping
from typing import Any

from ..backend import Ops
from ..checkpoints.files import require
from ..checkpoints.loader import Loader, Source, activation, positive, rope_frequencies, size
from ..errors import CheckpointError
from ..reference.layers import MLP, Block, SelfAttention
from ..reference.voxtral import Llama, Projector, Voxtral
from ..whisper import checkpoint as whisper

Config = Mapping[str, Any]

# What transformers takes for a key that config.json leaves out. Voxtral's are Mini's.
LLAMA = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
TEXT = {
    "vocab_size": 131072,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
}
AUDIO = {  # Whisper's name for the key, Voxtral's, and the default
    "d_model": ("hidden_size", 1280),
    "encoder_ffn_dim": ("intermediate_size", 5120),
    "encoder_layers": ("num_hidden_layers", 32),
    "encoder_attention_heads": ("num_attention_heads", 20),
    "num_mel_bins": ("num_mel_bins", 128),
}
ONLY = {  # the decoder's settings for which one value is implemented
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "sliding_window": None,
    "is_causal": True,
}
REALTIME = "Voxtral Realtime is another architecture, and is not supported; use Voxtral Mini 3B or Small 24B"


def section(config: Config, key: str) -> Config:
    value = config.get(key) or {}
    if not isinstance(value, Mapping):
        raise CheckpointError(f"config.json: {key} must be an object, not {value!r}")
    return value


def text_config(config: Config) -> Config:
    """The decoder's settings, with the rotation's brought to the top whichever way they are spelled."""
    text = {**TEXT, **section(config, "text_config")} if has_audio_tower(config) else {**LLAMA, **config}
    rope = {**section(text, "rope_parameters"), **section(text, "rope_scaling")}
    return {**text, "rope_type": rope.get("type"), **rope}


def audio_config(config: Config) -> Config:
    audio = section(config, "audio_config")
    return {**{key: size(audio, ours, default) for key, (ours, default) in AUDIO.items()}, **audio}


def has_audio_tower(config: Config) -> bool:
    return not str(config.get("model_type")).lower().startswith("llama")


def check_config(config: Config) -> None:
    kind, audio = str(config.get("model_type")).lower(), section(config, "audio_config")
    # Some conversions of the realtime model call themselves plain "voxtral".
    if "realtime" in f"{kind} {audio.get('model_type')}" or audio.get("sliding_window"):
        raise CheckpointError(f"config.json: {REALTIME}")
    if "tts" in kind:
        raise CheckpointError("config.json: Voxtral TTS makes speech, and is not supported")
    if kind not in ("voxtral", "llama"):
        raise CheckpointError(f"config.json: model_type {kind!r} is not supported")
    text = text_config(config)
    if text.get("quantization_config") or text.get("quantization"):
        raise CheckpointError("config.json: quantised checkpoints are not supported; load the original")
    require(text, ONLY, "config.json")
    require(audio, {"max_source_positions": 1500}, "config.json")


def decoder(load: Loader, name: str, text: Config, audio_token: int, tied: bool) -> Llama:
    width, hidden = size(text, "hidden_size"), size(text, "intermediate_size")
    heads, vocabulary = size(text, "num_attention_heads"), size(text, "vocab_size")
    key_heads, head_size = size(text, "num_key_value_heads", heads), size(text, "head_dim", width // heads)
    if heads % key_heads or head_size % 2:
        raise CheckpointError(
            f"config.json: {heads} heads of size {head_size} cannot rotate and share {key_heads} key heads"
        )
    eps = positive(text, "rms_norm_eps")
    inv_freq = load.ops.asarray(rope_frequencies(positive(text, "rope_theta"), head_size, load.ops.wide))

    def block(layer: str) -> Block:
        counts = zip("qkv", (heads, key_heads, key_heads))
        attention = SelfAttention(
            load.rms_norm(f"{layer}.input_layernorm", width, eps),
            load.stacked(width, *((f"{layer}.self_attn.{p}_proj", n * head_size, False) for p, n in counts)),
            load.linear(f"{layer}.self_attn.o_proj", width, heads * head_size),
            heads,
            key_heads,
            inv_freq,
            f"{layer}.self_attn",
        )
        mlp = MLP(
            load.rms_norm(f"{layer}.post_attention_layernorm", width, eps),
            load.stacked(width, *((f"{layer}.mlp.{p}_proj", hidden, False) for p in ("gate", "up"))),
            "swiglu",
            load.linear(f"{layer}.mlp.down_proj", width, hidden),
        )
        return Block(attention, mlp, layer)

    tied = tied and load.source.tie("lm_head", f"{name}.embed_tokens")
    # The two largest matrices come first, so that their temporary copies do not raise the peak memory.
    tokens = load.linear(f"{name}.embed_tokens", vocabulary, width)
    head = tokens._replace(name="lm_head") if tied else load.linear("lm_head", vocabulary, width)
    blocks = tuple(block(f"{name}.layers.{i}") for i in range(size(text, "num_hidden_layers")))
    return Llama(tokens, blocks, load.rms_norm(f"{name}.norm", width, eps), head, audio_token)


def read(ops: Ops, source: Source, config: Config) -> Voxtral | Llama:
    load, text = Loader(ops, source), text_config(config)
    tied = bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    if not has_audio_tower(config):
        return decoder(load, "model", text, -1, tied)
    if any(name.startswith("mm_streams_embeddings.") for name in getattr(source, "entries", ())):
        raise CheckpointError(f"{source.origin}: {REALTIME}")
    audio = audio_config(config)
    width, stacked = size(text, "hidden_size"), size(audio, "encoder_ffn_dim")
    if stacked % audio["d_model"] or 1500 * audio["d_model"] % stacked:
        raise CheckpointError("config.json: the audio intermediate_size must stack a whole number of frames")
    language = decoder(load, "model.language_model", text, size(config, "audio_token_id", 24), tied)
    projector = Projector(
        load.linear("model.multi_modal_projector.linear_1", width, stacked),
        activation(config, "projector_hidden_act"),
        load.linear("model.multi_modal_projector.linear_2", width, width),
    )
    encoder = whisper.encoder(load, "model.audio_tower", audio)._replace(clamp=True)
    return Voxtral(encoder, projector, language)
