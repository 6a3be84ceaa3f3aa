"""One scheduler for all the callers of a model."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refimpl
from refimpl import BackendError
from refimpl.engine import Batched, Request
from refimpl.engine.batch import Batch
from refimpl.model import decode
from refimpl.reference.sampling import Rules, Timestamps

MIXED = [
    Request([1, 2], 12),
    Request([3, 4, 5], 9, None, 1.0, 5, Rules(top_k=3)),
    Request([6] * 9, 12, None, 0.7, 1, Rules(suppress=tuple(range(20)), top_p=0.8), samples=2),
    Request([7, 8], 10, rules=Rules(stop=(9,)), beams=3),
    Request([9], 11, None, 2.0, 2, Rules(timestamps=Timestamps(30, 40)), keep_logits=True),
]


@pytest.fixture
def gpt(golden):
    return refimpl.load(golden / "auristream" / "checkpoint", "cpu")


@pytest.fixture
def steps(monkeypatch):
    """The number of jobs in each decode step."""
    sizes, step = [], Batch.step
    monkeypatch.setattr(Batch, "step", lambda batch: sizes.append(len(batch.jobs)) or step(batch))
    return sizes


def alone(model, request):
    return model.run([request], 1)[0].best.tokens


def finish(client, task):
    while not task.done:
        client.step()
    return task.result()


def test_callers_with_any_options_share_each_step(gpt, steps):
    clients = [gpt.scheduler.client(1) for _ in MIXED]
    tasks = [client.submit(decode(request)) for client, request in zip(clients, MIXED)]
    together = [finish(*pair).best.tokens for pair in zip(clients, tasks)]
    assert steps[0] == 5 and len(steps) == 11
    assert together == [alone(gpt, request) for request in MIXED]


def test_many_threads_each_get_their_own_answer(gpt, steps):
    requests = [Request([i % 60, 1], 5 + i % 20, None, 1.0, i, Rules(top_k=2 + i % 3)) for i in range(96)]
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda request: alone(gpt, request), requests))
    assert max(steps) > 1 and not gpt.scheduler.clients and not gpt.scheduler.batches.all
    assert together == [alone(gpt, request) for request in requests]


def test_a_short_call_is_not_held_behind_a_long_one(gpt):
    def slow():
        for _ in range(50):
            yield Batched(lambda items: [sum(range(100_000))], None, 1)
            yield Request([1], 100)

    with gpt.scheduler.client(4) as long, gpt.scheduler.client(1) as short:
        tasks = [long.submit(slow()) for _ in range(40)]
        long.step()
        assert len(finish(short, short.submit(decode(Request([2], 5)))).best.tokens) == 5
        assert not any(task.job and not task.job.live for task in tasks)


def test_an_abandoned_call_frees_its_rows_at_once(gpt, steps):
    with gpt.scheduler.client(1) as staying:
        task = staying.submit(decode(Request([2], 9)))
        with gpt.scheduler.client(2, streaming=True) as leaving:
            leaving.submit(decode(Request([1], 300, samples=3)))
            leaving.step(), leaving.step()
        assert [job.request.prompt for job in gpt.scheduler.running] == [[2]]
        assert finish(staying, task).best.tokens == alone(gpt, Request([2], 9))
    assert steps[:2] == [2, 1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_failure_touches_no_other_request(gpt):
    def halve(items):
        return [1 / item for item in items]

    def need(item):
        return (yield Batched(halve, item, 8))

    expected = alone(gpt, Request([2], 30))
    gpt.weights.tokens.weight[63] = np.nan
    works = [
        decode(Request([63] * 20, 9)),
        decode(Request([2], 30)),
        decode(Request([1], 9999)),
        need(0),
        need(2),
    ]
    with gpt.scheduler.client(5) as client:
        poisoned, good, long, zero, two = map(client.submit, works)
        assert (finish(client, good).best.tokens, finish(client, two)) == (expected, 0.5)
        assert (
            finish(client, client.submit(decode(Request([2], 30)))).best.tokens == expected
        )  # in the NaNs' slot
    for task, error in [(poisoned, BackendError), (long, refimpl.InputError), (zero, ZeroDivisionError)]:
        with pytest.raises(error):
            task.result()


def test_later_passes_start_before_an_earlier_ones_answers_are_waited_for(gpt, monkeypatch):
    monkeypatch.setattr(gpt.ops, "passes_in_flight", 3)
    log = []

    def halve(items):
        log.append(items)
        return (log.append(item) or 1 / item for item in items)

    def need(item):
        return (yield Batched(halve, item, 2))

    with gpt.scheduler.client(5) as client:
        *tasks, zero, last = (client.submit(need(item)) for item in (1, 2, 4, 0, 5))
        assert [finish(client, task) for task in [*tasks, last]] == [1, 0.5, 0.25, 0.2]
    assert log[:4] == [[1, 2], [4, 0], 1, 2]  # the last item waits, since its pass would not be full
    with pytest.raises(ZeroDivisionError):
        zero.result()


def test_one_callers_ctrl_c_does_not_fail_the_others(gpt, monkeypatch):
    expected, collect, calls = [alone(gpt, request) for request in MIXED], Batch.collect, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        collect(*arguments)

    monkeypatch.setattr(Batch, "collect", interrupted)
    with gpt.scheduler.client(5) as other:
        tasks = [other.submit(decode(request)) for request in MIXED]
        with pytest.raises(KeyboardInterrupt):
            alone(gpt, Request([1], 9))
        assert [finish(other, task).best.tokens for task in tasks] == expected


def test_a_row_that_outgrows_its_cache_leaves_the_others_their_graphs(gpt):
    with gpt.scheduler.client(2, streaming=True) as client:
        long = client.submit(decode(Request([1, 2], 700, None, 1.0)))
        while not long.job or long.job.length < 600:
            client.step()
        short = client.submit(decode(Request([3], 60)))
        client.step(), client.step()
        (first,) = gpt.scheduler.batches.running
        cache, graphs = first.cache.arrays.kv, dict(first.cache.step_graphs)
        while len(gpt.scheduler.batches.running) == 1:
            client.step()
        assert first.jobs == [short.job] and first.cache.arrays.kv is cache
        assert graphs and graphs.items() <= first.cache.step_graphs.items()
        assert finish(client, long).best.tokens == alone(gpt, long.job.request)


def test_a_retry_reuses_its_windows_cross_attention_keys(model, encoded, monkeypatch):
    calls, graphed = [], model.ops.graphed
    monkeypatch.setattr(
        model.ops, "graphed", lambda f, *a, **k: calls.append(f.__name__) or graphed(f, *a, **k)
    )

    def work(audio):
        first = yield Request([1, 50, 60], 4, audio, probe=1, probe_tokens=range(5, 8))
        return first, (yield Request([1, 50, 60], 4, audio))

    with model.scheduler.client(1) as client:
        first, second = finish(client, client.submit(work(encoded)))
        (held, *_), (made, *_) = (model.scheduler.batches.cross_kv([x]) for x in (encoded, encoded.copy()))
    assert np.array_equal(held.k[held.slot], made.k) and made.slot is None
    assert calls.count("write_cross_kv") == 1 and first.best.tokens == second.best.tokens
    p = np.exp(model.logits([1, 50], encoded)[1].astype(np.float64))
    assert first.probed == pytest.approx((p / p.sum())[5:8], rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_another_thread_uses_the_model(gpt):
    expected, stop = alone(gpt, Request([2], 9)), threading.Event()

    def busy():
        while not stop.is_set():
            gpt.generate([1] * 200, max_new_tokens=20)

    (thread := threading.Thread(target=busy)).start()
    try:
        for _ in range(5):
            if not (child := os.fork()):
                signal.alarm(30)
                os._exit(alone(gpt, Request([2], 9)) != expected)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()
