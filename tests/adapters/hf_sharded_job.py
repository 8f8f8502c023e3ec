"""Every rank runs `hf_sharded_job.py FOLDER`: a Trainer's job under FSDP2, whole and paused."""

import sys
import warnings
from pathlib import Path

from accelerate import DistributedType
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor

import trainbus
from tests.adapters.hf_jobs import Choices, build, outcome
from tests.support import StopAt, assert_same


def allow_fsdp_on_the_cpu():
    """Accelerate picks FSDP only on an accelerator, and otherwise falls back to DDP."""
    original = AcceleratorState.__init__

    def init(self, *given, fsdp_plugin=None, **named):
        original(self, *given, fsdp_plugin=fsdp_plugin, **named)
        if fsdp_plugin:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = init


def run(folder, train):
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    config |= {"transformer_layer_cls_to_wrap": "BertLayer"}
    args = {"fsdp": True, "fsdp_config": config, "save_steps": 4, "max_steps": 8}
    trainer, _ = build(Choices("classes", args=args), folder)
    output = train(trainer)
    trainer.accelerator.wait_for_everyone()
    found = outcome(trainer, output)
    assert any(isinstance(each, DTensor) for each in found["weights"].values())
    shards = {k: v.to_local() if isinstance(v, DTensor) else v for k, v in found["weights"].items()}
    return found | {"weights": shards}


if __name__ == "__main__":
    home = Path(sys.argv[1])
    allow_fsdp_on_the_cpu()
    warnings.simplefilter("error", trainbus.ResumeWarning)
    theirs = run(home / "theirs", lambda trainer: trainer.train())
    assert_same(run(home / "ours", trainbus.hf.train), theirs)
    run(home / "paused", lambda trainer: trainbus.hf.train(trainer, subscribers=[StopAt(5)]))
    assert_same(run(home / "paused", lambda trainer: trainbus.hf.train(trainer, True)), theirs)
