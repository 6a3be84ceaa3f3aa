"""Files that are decoded ahead, on threads and in other processes."""

import io
import os
import shutil
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
from media import encode

from refimpl import InputError
from refimpl.audio import Recording, ahead, read, read_ahead, worker

PCM = np.random.default_rng(0).integers(-32768, 32768, 16000 * 600).astype(np.int16)


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("long") / "long.wav").write_bytes(encode("wav", PCM, 16000))
    return path


@pytest.fixture
def started(monkeypatch):
    """The worker processes. Every file goes to one, and none may outlive the test."""
    processes, start = [], worker.Worker
    monkeypatch.setattr(ahead, "WORTH_A_PROCESS", -1)
    monkeypatch.setattr(worker, "Worker", lambda: processes.append(process := start()) or process)
    worker.end(worker.IDLE[os.getpid()])
    yield processes
    for thread in threading.enumerate():
        if thread.name.startswith("refimpl-read"):
            thread.join(60)
    worker.end(worker.IDLE[os.getpid()])
    assert all(process.returncode is not None for process in processes)


def samples_of(item):
    """Or the error, which a file gives only once it is read."""
    try:
        return item if isinstance(item, Exception) else item.whole()
    except InputError as error:
        return error


def outcome(audios, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = list(map(samples_of, read_ahead(audios, **options)))
    said = sorted(str(warning.message) for warning in caught if warning.category is UserWarning)
    return [repr(x) if isinstance(x, Exception) else x.tobytes() for x in found], said


def test_read_ahead_keeps_order_and_turns_failures_into_items(long_file, tmp_path):
    (tmp_path / "short.wav").write_bytes(encode("wav", PCM[:7], 16000))

    def audios():
        yield from (long_file, tmp_path / "short.wav", tmp_path / "missing.wav", PCM[:5], None)
        with io.BytesIO(encode("wav", PCM[:9], 16000)) as closed_on_next:
            yield closed_on_next

    found = [type(x) if isinstance(x, Exception) else len(x) for x in map(samples_of, read_ahead(audios()))]
    assert found == [len(PCM), 7, InputError, 5, InputError, 9]


def test_read_ahead_is_lazy(tmp_path):
    (tmp_path / "a.wav").write_bytes(encode("wav", PCM[:7], 16000))
    paths = iter([tmp_path / "a.wav"] * 100)
    recordings = read_ahead(paths)
    assert len(next(recordings)) == 7
    recordings.close()
    assert len(list(paths)) == 95


def test_a_gpu_gets_a_batch_of_short_files_ready_but_only_a_few_long_ones(long_file, tmp_path):
    (short := tmp_path / "a.wav").write_bytes(encode("wav", PCM[:7], 16000))
    for path, taken in ((short, 33), (long_file, max(5, ahead.THREADS))):
        paths = iter([path] * 100)
        next(read_ahead(paths, gpu_batch=32)).close()
        assert len(list(paths)) == 100 - taken


def test_a_process_gives_the_samples_warnings_and_errors_that_a_thread_does(started, tmp_path):
    stereo = (PCM[: 44100 * 40].reshape(-1, 2) / 1e5).astype(np.float32)
    mp3 = encode("mp3", stereo, 44100)
    files = {
        "a.mp3": mp3,
        "b\n\udcff.m4a": encode("m4a", stereo, 44100),
        "hole.mp3": mp3[:30000] + bytes(20000) + mp3[50000:],
        "header.wav": encode("wav", PCM[:0], 16000),
        "text.wav": b"This is not audio. " * 99,
        "again.mp3": mp3,
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    paths = [tmp_path / name for name in files]
    found, said = expected = outcome(paths)
    assert not started and "not an audio" in found[4] and len(said) == 1
    assert outcome(paths, gpu_batch=32) == expected
    assert started


def test_workers_are_used_again_and_import_nothing_from_the_current_folder(started, tmp_path, monkeypatch):
    (tmp_path / "av.py").write_text("open('imported', 'w')")
    (tmp_path / "a.wav").write_bytes(encode("wav", PCM[:7], 16000))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    assert [len(recording) for recording in read_ahead(["a.wav"] * 30, gpu_batch=32)] == [7] * 30
    assert 0 < len(started) <= ahead.THREADS and not os.path.exists("imported")


@pytest.mark.parametrize("program", ["echo", "false", "missing"])
def test_a_host_that_is_not_python_reads_by_itself(started, long_file, monkeypatch, program):
    monkeypatch.setattr(sys, "executable", shutil.which(program) or program)
    assert outcome([long_file], gpu_batch=1) == outcome([long_file])


def test_no_audio_is_lost_when_a_worker_is_killed(started, long_file, monkeypatch):
    append = Recording.append
    monkeypatch.setattr(Recording, "append", lambda *given: started[0].kill() or append(*given))
    [recording] = read_ahead([long_file], gpu_batch=1)
    assert np.array_equal(recording.whole(), PCM / 32768)


def test_what_a_worker_prints_is_not_taken_for_audio(started, long_file, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    assert outcome([long_file], gpu_batch=1) == outcome([long_file])
    assert started[0].poll() is None


def test_a_script_with_no_main_guard_runs_once(long_file, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, refimpl.audio as a\n"
        f"print(len(next(a.read_ahead([{str(long_file)!r}], gpu_batch=1))), len(a.worker.IDLE[os.getpid()]))"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == (f"{len(PCM)} 1\n", "")


def test_closing_early_ends_the_workers(started, long_file):
    recordings = read_ahead([long_file] * 9, gpu_batch=32)
    with next(recordings) as first:
        first.wait()
    recordings.close()
    assert started


def test_a_head_start_is_taken_up(started, long_file):
    with ahead.head_start(str(long_file)) as first:
        recording, _ = read_ahead([first, PCM[:5]])
        assert recording is first and np.array_equal(recording.whole(), read(long_file))
    assert len(started) == 1
