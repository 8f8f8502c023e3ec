"""A real Jupyter kernel: run a cell, interrupt it, and run it again."""

import re

import pytest

from tests.support import ENV

SETUP = """
from trainbus import *
from tests.support import job
run, steps = job(), 10**7
data = [next(iter(run.data))] * 10**6
"""
CELL = """
folder = RunFolder("run", report=False, save_every=None)
run.trainer.attach(folder).fit(data, steps=steps, resume=folder.latest())
"""


@pytest.mark.slow
def test_the_bar_is_live_and_an_interrupted_cell_resumes(tmp_path):
    clients = pytest.importorskip("jupyter_client.manager")
    kernel, client = clients.start_new_kernel(env=ENV, cwd=tmp_path)

    def execute(code, interrupt=False):
        said = []

        def hear(message):
            nonlocal interrupt
            content = message["content"]
            said.append(content.get("text") or content.get("data", {}).get("text/plain", ""))
            if interrupt and "".join(said).count("\r·") >= 2:
                interrupt = False
                kernel.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=hear, timeout=120)["content"]
        return reply.get("ename"), "".join(said)

    try:
        assert execute(SETUP)[0] is None
        error, said = execute(CELL, interrupt=True)
        assert error == "KeyboardInterrupt" and "received SIGINT" in said
        step = int(re.search(r"Ended at step ([\d,]+)", said)[1].replace(",", ""))
        error, said = execute(f"steps = {step + 5}" + CELL)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert error is None and f"Resuming at step {step:,}" in said and "Warning" not in said
    assert re.search(
        rf"Result\(step={step + 5}, epoch=1, reason='finished', train/loss=\S+\)$", said
    )
