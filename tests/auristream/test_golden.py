"""Against the authors' code, as golden/auristream/generate.py recorded it."""

import json

import numpy as np
import pytest
from safetensors import safe_open

import refimpl
from refimpl import CheckpointError
from refimpl.reference import layers, sampling
from refimpl.reference.ops import softmax

OLD = {"model_type": "AuriStream.AuriStream", "use_rope": False, "seq_len": 32, "skip_connections": False}


def close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.fixture(scope="module")
def each(folder, backend):
    return refimpl.load(folder, backend, "float32")


def test_each_module(folder, expected):
    model = refimpl.load(folder, "numpy")
    ops, w, ids = model.ops, model.weights, expected["tokens"][:1, :6]
    (attention, mlp, _), pos = w.blocks[0], layers.positions(ops, 1, 6)
    x = ops.embed(ids, w.tokens)
    attended = layers.self_attention(ops, attention, x, pos)
    first = layers.mlp(ops, mlp, attended)
    second = layers.block(ops, w.blocks[1], first, pos)
    ours = {
        w.tokens.name: x,
        attention.norm.name: ops.norm(x, attention.norm),
        attention.qkv.name: ops.norm_linear(x, attention.norm, attention.qkv),
        attention.out.name: attended - x,
        mlp.norm.name: ops.norm(attended, mlp.norm),
        mlp.up.name: ops.norm_linear(attended, mlp.norm, mlp.up),
        mlp.down.name: first - attended,
        w.blocks[0].name: first,
        w.blocks[1].name: second,
        w.norm.name: ops.norm(second, w.norm),
        w.head.name: ops.logits(second, w.norm, w.head),
    }
    assert {f"layers.{name}" for name in ours} == {name for name in expected if name.startswith("layers.")}
    for name, value in ours.items():
        close(value[0], expected[f"layers.{name}"])


def test_every_head(each, expected):
    ids = expected["tokens"][0]
    logits = each.logits(ids, heads="all")
    assert logits.shape == (3, 18, 64)
    for head in range(3):
        close(logits[head, : 18 - head], expected[f"logits.{head}"])  # upstream drops the last rows
        assert np.array_equal(each.logits(ids, heads=head), logits[head])


@pytest.mark.parametrize("normalize", [None, "l2", "learned"])
def test_hidden_states(each, expected, normalize):
    states = each.embed(expected["tokens"][0], "all", normalize=normalize)
    for ours, theirs in zip(states, expected[f"states.{normalize}"], strict=True):
        close(ours[5::6], theirs)


def test_loss_with_ignored_labels(each, expected):
    close(each.loss(expected["tokens"], expected["labels"]), expected["loss"])
    (first, second), labels = expected["tokens"], expected["labels"]  # the second row's tail is padding
    close(each.loss([first, second[:11]], [labels[0], labels[1, :11]]), expected["loss"])


def test_attention_maps(each, expected):
    maps = each.attention_maps(expected["tokens"][0], "all")
    close(maps, expected["maps"])
    assert not np.triu(maps, 1).any()
    assert np.array_equal(each.attention_maps(expected["tokens"][0]), maps[-1])


def test_greedy_generation(each, expected):
    result = each.generate(expected["tokens"][0, :7], max_new_tokens=12, return_logits=True)
    assert result.tokens == expected["greedy"].tolist()
    close(result.logits, expected["greedy_logits"])


def test_scores_follow_from_the_logits(each, expected):
    ids, p = expected["tokens"][0], softmax(np, expected["logits.0"][:-1])
    scores = each.score(ids)
    assert np.isnan([scores.surprisal[0], scores.entropy[0]]).all()
    close(scores.surprisal[1:], -np.log(p[np.arange(17), ids[1:]]))
    close(scores.entropy[1:], -(p * np.log(p)).sum(axis=-1))


def test_trailing_windows_at_the_real_context(model, expected):
    close(model.logits(expected["far.tokens"])[127::128], expected["far.logits"])


def test_filtered_distributions(golden, expected):
    with safe_open(golden / "auristream" / "expected.safetensors", "numpy") as file:
        filters = json.loads(file.metadata()["filters"])
    for (temperature, top_k, top_p), theirs in zip(filters, expected["sampling.kept"], strict=True):
        logits = expected["sampling.logits"] / temperature
        logits = logits if top_k is None else sampling.keep_top_k(np, logits, top_k)
        ours = softmax(np, logits if top_p is None else sampling.keep_top_p(np, logits, top_p))
        # Which of four equal tokens top-p drops depends on torch's unstable sort, so compare them ranked.
        assert np.array_equal(ours[:2] > 0, theirs[:2] > 0)
        np.testing.assert_allclose(np.sort(ours), np.sort(theirs), rtol=1e-5)


def test_no_biases_and_no_stored_frequencies(edited, expected):
    def strip(tensors):
        return {name: value for name, value in tensors.items() if name.endswith("weight")}

    model = edited(strip, bias=False, n_head=5, rope_theta=500.0)
    close(model.logits(expected["tokens"][0]), expected["plain.logits"])


def old_names(tensors):
    def rename(name):
        return name.replace("lm_head", "coch_head") if "head" in name else f"transformer.{name}"

    return {rename(name): value for name, value in tensors.items() if "inv_freq" not in name}


def test_old_layout(edited, expected):
    model = edited(lambda tensors: old_names(tensors | {"wpe.weight": expected["old.wpe"]}), **OLD)
    ids = expected["tokens"][0]
    close(model.logits(ids), expected["old.logits"])
    result = model.generate(ids, max_new_tokens=40, return_logits=True)  # past its 32 learned positions
    close(result.logits, model.logits([*ids, *result.tokens])[17:-1])


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (old_names, OLD | {"use_rope": True}, "old AuriStream layout with rotary positions"),
        (old_names, {}, "old AuriStream layout with rotary positions"),
        (old_names, OLD, "wpe.weight is missing"),
        (dict, {"model_type": "AuriStreamParallel"}, "AuriStreamParallel"),
        (dict, {"architectures": ["AuriStreamParallelModel"]}, "AuriStreamParallel"),
        (dict, {"input_conv_kernel_size": 3}, "input_conv_kernel_size"),
        (dict, {"skip_connections": True}, "skip_connections"),
        (dict, {"n_pred_steps": 4}, "future_heads.2.weight is missing"),
        (dict, {"n_head": 3}, "3 heads"),
        (lambda tensors: tensors | {"wpe.weight": tensors["wte.weight"]}, {}, "learned positions"),
    ],
)
def test_refused_by_name(edited, change, config, message):
    with pytest.raises(CheckpointError, match=message):
        edited(change, **config)
