"""Whisper's weights, from transformers' names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..backend import Ops
from ..checkpoints.files import generation_config
from ..checkpoints.loader import Loader, Source, activation, size
from ..errors import CheckpointError
from ..reference.layers import MLP, Block, SelfAttention
from ..reference.weights import Activation
from ..reference.whisper import CrossAttention, DecoderBlock, Encoder, TextDecoder, Whisper


def self_attention(load: Loader, layer: str, width: int, heads: int) -> SelfAttention:
    if width % heads:
        raise CheckpointError(f"config.json: a width of {width} does not divide into {heads} heads")
    name = f"{layer}.self_attn"
    qkv = load.stacked(width, *((f"{name}.{part}_proj", width, part != "k") for part in "qkv"))
    out = load.linear(f"{name}.out_proj", width, width, bias=True)
    return SelfAttention(load.layer_norm(f"{name}_layer_norm", width), qkv, out, heads, heads, None, name)


def cross_attention(load: Loader, layer: str, width: int, heads: int) -> CrossAttention:
    name = f"{layer}.encoder_attn"
    return CrossAttention(
        load.layer_norm(f"{name}_layer_norm", width),
        load.linear(f"{name}.q_proj", width, width, bias=True),
        load.stacked(width, (f"{name}.k_proj", width, False), (f"{name}.v_proj", width, True)),
        load.linear(f"{name}.out_proj", width, width, bias=True),
        heads,
        name,
    )


def mlp(load: Loader, layer: str, width: int, hidden: int, act: Activation) -> MLP:
    return MLP(
        load.layer_norm(f"{layer}.final_layer_norm", width),
        load.linear(f"{layer}.fc1", hidden, width, bias=True),
        act,
        load.linear(f"{layer}.fc2", width, hidden, bias=True),
    )


def encoder(load: Loader, name: str, config: Mapping[str, Any]) -> Encoder:
    load = Loader(load.ops, load.source, encoder=True)
    width, heads = size(config, "d_model"), size(config, "encoder_attention_heads")
    hidden, act = size(config, "encoder_ffn_dim"), activation(config, "activation_function")
    layers = (f"{name}.layers.{i}" for i in range(size(config, "encoder_layers")))
    return Encoder(
        load.conv(f"{name}.conv1", width, size(config, "num_mel_bins", 80)),
        load.conv(f"{name}.conv2", width, width),
        load.positions(f"{name}.embed_positions", size(config, "max_source_positions", 1500), width),
        tuple(
            Block(self_attention(load, layer, width, heads), mlp(load, layer, width, hidden, act), layer)
            for layer in layers
        ),
        load.layer_norm(f"{name}.layer_norm", width),
    )


def decoder(load: Loader, name: str, config: Mapping[str, Any]) -> TextDecoder:
    width, heads = size(config, "d_model"), size(config, "decoder_attention_heads")
    hidden, act = size(config, "decoder_ffn_dim"), activation(config, "activation_function")
    layers = (f"{name}.layers.{i}" for i in range(size(config, "decoder_layers")))
    vocabulary = size(config, "vocab_size")
    tied = config.get("tie_word_embeddings", True) and load.source.tie("proj_out", f"{name}.embed_tokens")
    # Its rows are mostly one shared vector, so int8 would spend its steps on that and blur what differs.
    tokens = load.linear(f"{name}.embed_tokens", vocabulary, width, exact=True)
    return TextDecoder(
        tokens,
        load.positions(f"{name}.embed_positions", size(config, "max_target_positions", 448), width),
        tuple(
            DecoderBlock(
                self_attention(load, layer, width, heads),
                cross_attention(load, layer, width, heads),
                mlp(load, layer, width, hidden, act),
                layer,
            )
            for layer in layers
        ),
        load.layer_norm(f"{name}.layer_norm", width),
        tokens._replace(name="proj_out") if tied else load.linear("proj_out", vocabulary, width, exact=True),
    )


def read(ops: Ops, source: Source, config: Mapping[str, Any]) -> Whisper:
    load = Loader(ops, source)
    audio = encoder(load, "model.encoder", config)._replace(fp8_output=ops.storage == "fp8")
    return Whisper(audio, decoder(load, "model.decoder", config))


def alignment_heads(folder: Path | None, decoder: TextDecoder) -> dict[int, list[int]]:
    """By layer, the cross-attention heads that follow the speech; failing a list, all in the upper half.

    A distilled model may have its teacher's list, which names layers that it lacks and means nothing.
    """
    layers, heads = len(decoder.blocks), decoder.blocks[0].cross.heads
    every = [[layer, head] for layer in range(layers) for head in range(heads)]
    listed = generation_config(folder).get("alignment_heads")
    if not listed or not isinstance(listed, list) or any(pair not in every for pair in listed):
        listed = every[layers // 2 * heads :]
    return {layer: [head for head in range(heads) if [layer, head] in listed] for layer, _ in listed}
