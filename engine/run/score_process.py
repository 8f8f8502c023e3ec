"""The process in which a split's `score` runs while training goes on."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ProcessPoolExecutor

import torch

from trainbus._common.platform import STOP_SIGNALS
from trainbus.engine.data.search import search
from trainbus.engine.runtime import rng

Score = Callable[..., object]
_score: Score
"""Set only in the scoring process."""


def require_independent(split: str, score: Score, of_the_run: Collection[object]) -> None:
    """Refuse a score that reads what training changes, or that needs a GPU."""
    changing, problem = set(map(id, of_the_run)), None
    if "fork" not in multiprocessing.get_all_start_methods():
        problem = "this system cannot fork"
    for value, path, *_ in search(score):
        name = "score" + path.removeprefix("data")
        if id(value) in changing:
            problem = f"{name} is a part of the run, which that process would not see change"
        elif isinstance(value, torch.Tensor) and not value.is_cpu:
            problem = f"{name} is on {value.device}, which a forked process cannot use"
        if problem:
            raise ValueError(
                f"The score of evals[{split!r}] cannot run in another process: {problem}. Put all "
                "that it needs into the records, or leave out background=True."
            )


class ScoreProcess:
    """Runs a `score` in a forked process, so closures work and no `__main__` guard is needed."""

    def __init__(self, score: Score) -> None:
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(1, context, _set_up, (score, os.getpid()))
        self._pid = self._pool.submit(os.getpid).result()
        self._latest: Future[bytes] | None = None

    def submit(self, records: object) -> Future[bytes]:
        """Start scoring. Pickle the records here, or torch would use a file for each tensor."""
        self._latest = self._pool.submit(_run, pickle.dumps((records, rng.host_states())))
        return self._latest

    def close(self) -> None:
        is_idle = self._latest is None or self._latest.done()
        if not is_idle:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._pool.shutdown(wait=is_idle)


def _set_up(score: Score, trainer: int) -> None:
    global _score
    _score = score
    torch.set_num_threads(1)  # A forked process lacks the parent's thread pool.
    torch.set_grad_enabled(False)

    def on_signals(handler: Callable[..., None] | signal.Handlers) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, handler)

    def exit_with_the_trainer() -> None:
        while os.getppid() == trainer:
            time.sleep(0.5)
        os._exit(0)

    # A signal to the whole job must not end the score that the last checkpoint waits for.
    on_signals(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: on_signals(signal.SIG_DFL))
    threading.Thread(target=exit_with_the_trainer, daemon=True).start()


def _run(job: bytes) -> bytes:
    records, streams = pickle.loads(job)
    rng.set_host_states(streams)
    return pickle.dumps(_score(records))
