import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ENV, ROOT, python, read_log
from trainbus._common import platform
from trainbus._common.platform import Lock, RunLock

HIDE_POSIX = """
import os, signal, sys
sys.modules["fcntl"] = None
for name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "sigwaitinfo", "sigtimedwait", "pthread_sigmask"):
    delattr(signal, name)
del os.lockf
"""

TRAIN = """
import signal, sys
from trainbus import RunFolder
from tests.support import StopAt, assert_same, job, state_of

def train(folder, stop=None):
    run = job(loader={"num_workers": 1, "multiprocessing_context": "spawn"})
    files = RunFolder(folder, report=False)
    run.trainer.attach(files, StopAt(stop)).fit(run.data, epochs=1, resume=files.latest())
    return state_of(run)

assert sys.modules["fcntl"] is None and not hasattr(signal, "SIGUSR1")
train("run", stop=3)
assert_same(train("run"), train("unbroken"))
"""


@pytest.mark.slow
def test_a_run_resumes_with_spawned_workers_and_no_posix_calls(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HIDE_POSIX)  # So that the workers lack them too.
    options = {"cwd": tmp_path, "env": {**ENV, "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}}
    assert "Resuming at step 3" in python("-c", TRAIN, **options).stdout
    assert read_log(tmp_path / "run/log.jsonl") == read_log(tmp_path / "unbroken/log.jsonl")
    assert "finished" in python("-m", "trainbus", "show", "run", **options).stdout


def test_a_lock_excludes_this_process_and_any_thread_releases_it(tmp_path):
    lock, other = RunLock(tmp_path / ".lock"), RunLock(tmp_path / ".lock")
    assert not other.is_taken() and not os.listdir(tmp_path)
    lock.acquire()
    assert (other.is_taken(), other.held_in_this_process, other.held) == (True, True, False)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(TimeoutError):
            pool.submit(Lock(tmp_path / ".lock", 0).acquire).result()
        pool.submit(lock.release).result()
    assert (other.is_taken(), other.held_in_this_process) == (False, False)


def test_a_lock_ends_with_its_process_though_a_forked_child_lives(tmp_path):
    code = (
        "import os, pathlib, sys; from trainbus._common.platform import RunLock\n"
        "lock = RunLock(pathlib.Path(sys.argv[1])); lock.acquire()\n"
        "if os.fork() == 0: print('forked', flush=True)\n"
        "print(os.read(0, 1).decode(), flush=True)"
    )
    lock, pipes = RunLock(tmp_path / ".lock"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path / ".lock"], env=ENV, **pipes
    ) as run:
        assert run.stdout.readline() == b"forked\n"
        assert lock.is_taken() and not lock.held_in_this_process
        run.kill()
        run.wait()
        assert not lock.is_taken()
        assert run.communicate(b"x")[0] == b"x\n"  # The child was alive all along.


def test_looking_at_a_lock_never_keeps_a_run_from_starting(tmp_path):
    lock, done = RunLock(tmp_path / ".lock"), threading.Event()

    def look():
        while not done.wait(0.001):
            RunLock(tmp_path / ".lock").is_taken()

    with ThreadPoolExecutor(1) as pool:
        looking = pool.submit(look)
        try:
            for _ in range(100):
                lock.acquire()
                assert lock.held
                lock.release()
                done.wait(0.001)
        finally:
            done.set()
    looking.result()


def test_a_reader_who_may_not_write_still_sees_the_lock(tmp_path, monkeypatch):
    def refuse(path, seconds):
        raise PermissionError(path)

    lock, reader = RunLock(tmp_path / ".lock"), RunLock(tmp_path / ".lock")
    monkeypatch.setattr(platform, "Lock", refuse)
    lock.acquire()
    assert reader.is_taken()
    lock.release()
    assert not reader.is_taken()
