import os
import subprocess
import sys
import threading

import pytest
from threadpoolctl import threadpool_limits

from refimpl_backends.cpu import CpuOps, threads
from refimpl_backends.cpu.threads import pool


def blas_threads():
    return {library["num_threads"] for library in threads.blas().info()}


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True
    ).stdout


@pytest.fixture
def three(monkeypatch):
    monkeypatch.setattr(threads, "usable", lambda: 3)


@pytest.mark.skipif(not threads.blas().info(), reason="this BLAS has no thread setting")
def test_blas_gets_its_threads_back_when_the_last_model_is_done():
    first, second = CpuOps().active(), CpuOps().active()
    with threadpool_limits(2):
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
        second.__exit__(None, None, None)
        assert blas_threads() == {2}


@pytest.mark.skipif(not threads.blas().info(), reason="this BLAS has no thread setting")
def test_the_pool_keeps_to_a_limit_on_blas():
    with threadpool_limits(1), CpuOps().active():
        assert pool.size == 1


@pytest.mark.parametrize(
    ("text", "cores"), [("150000 100000\n", 2), ("5000 100000", 1), ("max 100000\n", 16)]
)
def test_a_containers_quota(tmp_path, text, cores):
    (tmp_path / "cpu.max").write_text(text)
    assert threads.quota(tmp_path / "cpu.max") == cores


def test_pieces_run_side_by_side_and_once(three):
    meeting, done = threading.Barrier(3, timeout=30), []
    with CpuOps().active():
        pool.each(lambda piece: done.append((meeting.wait(), piece)[1]), range(9))
    assert sorted(done) == list(range(9))


@pytest.mark.parametrize("length", [1, 2, 3, 17, 1000])
@pytest.mark.parametrize("work", [0, 1, 1 << 19, 1 << 30])
def test_shares_cover_the_range_and_none_is_empty(three, length, work):
    parts = [range(length)[part] for part in threads.shares(length, work)]
    assert [i for part in parts for i in part] == list(range(length))
    assert all(parts) and len(parts) <= 3


def test_a_failure_on_another_thread_reaches_the_caller(three):
    meeting = threading.Barrier(3, timeout=30)

    def work(piece):
        meeting.wait()
        if threading.current_thread().name == "refimpl-cpu":
            raise ZeroDivisionError

    with CpuOps().active():
        with pytest.raises(ZeroDivisionError):
            pool.each(work, range(3))
        pool.each(lambda piece: meeting.wait(), range(3))  # and the threads live on


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_process_gets_threads_of_its_own():
    code = """
import os, threading
from refimpl_backends.cpu import CpuOps, threads
threads.usable = lambda: 2
def meet():
    meeting = threading.Barrier(2, timeout=20)
    with CpuOps().active():
        threads.pool.each(lambda piece: meeting.wait(), range(2))
meet()
print(os.wait()[1]) if os.fork() else meet()
"""
    assert python(code) == "0\n"


def test_whisper_runs_without_importing_scipy(golden):
    code = f"""
import sys, numpy, refimpl
refimpl.load({str(golden / "whisper" / "checkpoint")!r}, "cpu").generate([1], numpy.zeros(800, "float32"), 2)
print("scipy" in sys.modules)
"""
    assert python(code) == "False\n"
