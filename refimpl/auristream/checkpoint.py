"""AuriStream's weights, from the authors' current names or their older `transformer.` ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..backend import Ops
from ..checkpoints.loader import Loader, Source, positive, rope_frequencies, size
from ..errors import CheckpointError
from ..reference.arrays import Array
from ..reference.auristream import AuriStream
from ..reference.layers import MLP, Block, SelfAttention

EPS = 1e-6
CURRENT, OLD = "AuriStream", "AuriStream.AuriStream"  # model_type
OLD_ROTARY = "the old AuriStream layout with rotary positions (use_rope)"


def unverified(what: str) -> CheckpointError:
    return CheckpointError(f"{what} is not supported: there is no code of the authors' to check it against")


def check_config(config: Mapping[str, Any]) -> None:
    kind = config.get("model_type")
    if "AuriStreamParallel" in f"{kind} {config.get('architectures')}":
        raise unverified("config.json: AuriStreamParallel, a bidirectional model,")
    if str(kind).lower() not in (CURRENT.lower(), OLD.lower()):
        raise unverified(f"config.json: model_type {kind!r}")
    for key in ("input_conv_kernel_size", "skip_connections"):
        if config.get(key):
            raise unverified(f"config.json: {key} = {config[key]!r}")
    if kind == OLD and config.get("use_rope"):
        raise unverified(f"config.json: {OLD_ROTARY}")


def context(config: Mapping[str, Any]) -> int:
    return size(config, "seq_len", 4096)


def frequencies(load: Loader, name: str, head_size: int, config: Mapping[str, Any]) -> Array:
    """The stored values win over the config, as upstream: rounded ones shift far angles by radians."""
    if name in load.source:
        return -load.read(name, head_size // 2).astype("float32")
    return load.ops.asarray(-rope_frequencies(positive(config, "rope_theta", 10000), head_size, np.float32))


def block(load: Loader, name: str, config: Mapping[str, Any], rotary: bool) -> Block:
    width, heads, bias = size(config, "n_embd", 768), size(config, "n_head", 12), bool(config.get("bias"))
    if width % (2 * heads if rotary else heads):
        raise CheckpointError(f"config.json: a width of {width} does not suit {heads} heads")
    attention = SelfAttention(
        load.rms_norm(f"{name}.norm1", width, EPS),
        load.linear(f"{name}.attn.c_attn", 3 * width, width),
        load.linear(f"{name}.attn.c_proj", width, width),
        heads,
        heads,
        frequencies(load, f"{name}.attn.rotary.inv_freq", width // heads, config) if rotary else None,
        f"{name}.attn",
    )
    mlp = MLP(  # the config's `bias` reaches these two layers only
        load.rms_norm(f"{name}.norm2", width, EPS),
        load.linear(f"{name}.mlp.c_fc", 4 * width, width, bias),
        "silu",
        load.linear(f"{name}.mlp.c_proj", width, 4 * width, bias),
    )
    return Block(attention, mlp, name)


def read(ops: Ops, source: Source, config: Mapping[str, Any]) -> AuriStream:
    load, old = Loader(ops, source), "coch_head.weight" in source
    if old and (config.get("use_rope") or ("use_rope" not in config and "wpe.weight" not in source)):
        raise unverified(f"{source.origin}: {OLD_ROTARY}")
    if not old and "wpe.weight" in source:
        raise unverified(f"{source.origin}: the current AuriStream layout with learned positions (wpe)")
    width, vocabulary = size(config, "n_embd", 768), size(config, "vocab_size", 8192)
    future = range(size(config, "n_pred_steps", 1) - 1)
    return AuriStream(
        load.linear("wte", vocabulary, width),
        load.positions("wpe", context(config), width) if old else None,
        tuple(block(load, f"h.{i}", config, rotary=not old) for i in range(size(config, "n_layer", 12))),
        load.rms_norm("ln_f", width, EPS),
        load.linear("coch_head" if old else "lm_head", vocabulary, width)._replace(name="lm_head"),
        tuple(load.linear(f"future_heads.{j}", vocabulary, width) for j in future),
    )
