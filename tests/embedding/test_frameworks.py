"""Windows, pooling and scores on another array module equal numpy's, which the goldens pin."""

import numpy as np
import pytest

import refimpl

RANDOM = np.random.default_rng(0)
AUDIO, IDS = RANDOM.standard_normal(16000 * 31, np.float32) / 10, RANDOM.integers(64, size=24)


@pytest.fixture(params=["array_api_strict", "torch", "mlx.core"])
def agree(golden, request):
    xp = pytest.importorskip(request.param)

    def agree(family, *calls):
        ours, theirs = (refimpl.load(golden / family / "checkpoint", backend) for backend in ("cpu", xp))
        for call in calls:
            result, expected = call(theirs), call(ours)
            assert (type(result), np.shape(result)) == (type(expected), np.shape(expected))
            assert np.linalg.norm(result - expected) < 1e-4 * np.linalg.norm(expected)

    return agree


def test_audio(agree):
    agree(
        "voxtral",
        lambda model: model.embed(AUDIO, [0, 1], overlap=4, bins=10, normalize="l2"),
        lambda model: model.embed(AUDIO[:9000], 0, window=2, normalize="learned"),
    )


def test_tokens(agree):
    agree(
        "auristream",
        lambda model: model.embed(IDS, "all", window=16, bins=0.03, normalize="learned"),
        lambda model: model.logits(IDS, heads="all", window=16),
        lambda model: model.score([IDS[:9], IDS[:17]])[0].surprisal[1:],
        lambda model: model.loss(IDS[:16], np.where(IDS[:16] % 2, IDS[8:], -100)),
        lambda model: model.attention_maps(IDS[:16], "all"),
    )
