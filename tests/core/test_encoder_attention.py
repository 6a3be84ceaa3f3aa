"""Results are the same whether a batch caches cross-attention keys and values or the encoder's output."""

import numpy as np
import pytest

import refimpl
from refimpl.backend import Ops
from refimpl.engine import Request


class Limited(Ops):
    """Up to two windows have their keys and values cached."""

    batches = ()

    def max_cross_kv_windows(self, length, heads, size):
        return 2

    def attend_to_encoder(self, q, w, audio):
        self.batches += (len(q),)
        return super().attend_to_encoder(q, w, audio)


@pytest.fixture
def models(golden):
    return [refimpl.load(golden / "whisper" / "checkpoint", ops) for ops in (Limited(), Ops())]


def requests(model, lengths, **options):
    shape, rng = model.weights.encoder.positions.weight.shape, np.random.default_rng(len(lengths))
    return [Request([1, 40 + n], n, rng.standard_normal(shape, "f"), **options) for n in lengths]


def assert_same(got, expected):
    assert [job.best.tokens for job in got] == [job.best.tokens for job in expected]
    assert [job.best.score for job in got] == pytest.approx([job.best.score for job in expected], abs=1e-4)


def test_the_form_follows_the_size_of_each_batch(models):
    limited, plain = models
    limited.ops.on_gpu = True  # so that the cache outlives a call
    for lengths, beams in [((3, 4), 0), ((2, 6, 3, 4, 5), 0), ((2, 3, 4), 2), ((4,), 0)]:
        limited.ops.batches, work = (), requests(plain, lengths, beams=beams)
        assert_same(limited.run(work, 4), plain.run(work, 4))
        assert bool(limited.ops.batches) == (len(lengths) > 2)


def test_a_running_batch_changes_form_and_grows(models):
    limited, plain = models
    work, tasks = requests(plain, (9, 8, 7, 6, 5)), []
    with limited.scheduler.client(64, streaming=True) as client:
        for request in work:
            tasks.append(client.submit(refimpl.model.decode(request)))
            while tasks[-1].job is None:
                client.step()
        assert not any(task.done for task in tasks[:3]) and limited.ops.batches
        while not all(task.done for task in tasks):
            client.step()
    assert_same([task.result() for task in tasks], plain.run(work, 5))


def test_keys_and_values_that_would_not_fit_are_not_made(models):
    limited, plain = models
    limited.ops.spare_memory = lambda: 1000
    work = requests(plain, (3,))
    assert_same(limited.run(work, 1), plain.run(work, 1))
    assert limited.ops.batches
