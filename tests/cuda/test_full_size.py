"""Kernels are compiled for each shape, so the published sizes get a check of their own. It needs a card."""

import numpy as np
import pytest

from refimpl import bench
from refimpl.families import load_random, published_sizes
from refimpl.registry import open_backend
from refimpl.voxtral import bench as voxtral_bench


@pytest.mark.parametrize(
    ("size", "rows"),
    [("turbo", 9), ("large-v3", 1), ("voxtral-mini", 2), ("auristream-100m", 40), ("auristream-1b", 1)],
)
def test_cached_steps_are_as_close_as_rounding_each_op_allows(size, rows, emulated):
    if emulated or open_backend("cuda").device.free_memory() < 5 * published_sizes()[size][1] + 4e9:
        pytest.skip("needs a card with room for the model in float32")
    model = load_random(size, "cuda")
    prompt = {"Whisper": [1, 2, 3], "Voxtral": voxtral_bench.PROMPT}.get(model.family, [*range(1500)])
    clips = None if model.family == "AuriStream" else bench.noise(rows)
    options = {"stop_tokens": (), "suppress_tokens": [24], "return_logits": True, "batch_size": rows}
    for _ in range(2):  # the second run replays the passes that can be recorded
        last = model.generate([prompt] * rows, clips, 6, 1.0, seed=0, **options)[-1]
    half = model.dtype
    del model
    exact, rounded = (
        load_random(size, "cupy", dtype).logits(prompt + last.tokens[:-1], clips and clips[-1])[-6:]
        for dtype in ("float32", half)
    )
    assert np.linalg.norm(last.logits - exact) <= 1.5 * np.linalg.norm(rounded - exact)
