"""The loop that a careful person would write for a composed job."""

import contextlib
import random

import numpy as np
import torch
from torch import nn

from tests.random_jobs.compose import EPOCHS, factor
from trainbus import Mean


@contextlib.contextmanager
def own_streams():
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python)
    np.random.set_state(numpy)


class HandLoop:
    def __init__(self, plan, job):
        self.plan, self.job, self.optimizer = plan, job, job.optimizer
        self.scaler = torch.amp.GradScaler("cpu", enabled=plan.precision == "fp16")
        self.steps = self.taken = self.counted = 0
        self.average, self.bad_step = {}, plan.bad_step
        self.base_rate = float(self.optimizer.param_groups[0]["lr"])

    def run(self):
        plan, job = self.plan, self.job
        if plan.modes == "eval":
            job.model.train()
        if plan.optimizer == "schedule-free":
            self.optimizer.train()
        if plan.eval_first:
            self.validate()
        for epoch in range(1, EPOCHS + 1):
            if plan.loader == "growing":
                job.data.dataset.set_epoch(epoch - 1)
            sampler = getattr(job.data, "batch_sampler", None)
            getattr(getattr(sampler, "sampler", sampler), "set_epoch", int)(epoch - 1)
            to_drop = 0
            for batch in job.data:
                if self.steps + 1 == self.bad_step and not self.taken:
                    to_drop, self.bad_step = plan.accumulate, None
                if to_drop:
                    to_drop -= 1
                    continue
                self.micro_batch(batch)
                if self.taken == plan.accumulate:
                    self.update()
            if self.taken:
                self.update()
            if plan.validation:
                self.validate()
            job.after_epoch(epoch)

    def micro_batch(self, batch):
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.plan.precision)
        if not self.taken:
            self.optimizer.zero_grad()
        self.taken += 1
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = self.job.loss(batch)
        if not isinstance(loss, Mean) or loss.count:
            self.counted += 1
            self.scaler.scale(getattr(loss, "value", loss) / self.plan.accumulate).backward()

    def update(self):
        plan, job = self.plan, self.job
        for group in self.optimizer.param_groups if plan.schedule == "factor" else ():
            rate = self.base_rate * factor(self.steps)
            group["lr"] = group["lr"].fill_(rate) if plan.tensor_rate else rate
        if self.counted:
            trained = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
            every = (*job.model.parameters(), job.gain)
            parameters = [p for p in every if id(p) in trained and p.grad is not None]
            for each in parameters if self.counted < plan.accumulate else ():
                share = torch.tensor(plan.accumulate / self.counted)
                each.grad.mul_(share if plan.empty_batches else plan.accumulate / self.counted)
            guarded = plan.skip_nonfinite or plan.precision == "fp16"
            sound = not guarded or all(p.grad.to_dense().isfinite().all() for p in parameters)
            weights = dict(enumerate(job.model.parameters())) if plan.ema else {}
            for place, each in weights.items():
                if each.grad is not None:
                    wide = torch.promote_types(each.dtype, torch.float32)
                    self.average.setdefault(place, each.detach().to(wide, copy=True))
            if plan.clip:
                self.scaler.unscale_(self.optimizer)
                self.clip(parameters)
            if sound or plan.precision == "fp16":
                self.scaler.step(self.optimizer)
                self.scaler.update()
            for place, average in self.average.items() if sound else ():
                average.lerp_(weights[place].detach().to(average.dtype), 1 - plan.ema)
        self.steps, self.taken, self.counted = self.steps + 1, 0, 0
        if job.scheduler:
            job.scheduler.step()

    def clip(self, parameters):
        for each in parameters:
            each.grad = each.grad.coalesce() if each.grad.is_sparse else each.grad
        values = [p.grad.values() if p.grad.is_sparse else p.grad for p in parameters]
        if limit := self.plan.clip.get("clip_value"):
            for each in values:
                each.clamp_(-limit, limit)
        norm = nn.utils.get_total_norm(values)
        nn.utils.clip_grads_with_norm_(parameters, self.plan.clip["clip_norm"], norm)

    def validate(self):
        with own_streams() if self.plan.validation == "isolated" else contextlib.nullcontext():
            self.score()

    @torch.no_grad()
    def score(self):
        model, averages = self.job.model, self.plan.optimizer == "schedule-free"
        body_trains = model[0].training
        if averages:
            self.optimizer.eval()
        model.eval()
        for batch in self.job.val_data:
            self.job.score(batch)
        if averages:
            self.optimizer.train()
        model.train()
        model[0].train(body_trains)
