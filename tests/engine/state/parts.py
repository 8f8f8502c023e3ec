"""Models and optimizers whose state is awkward to save."""

import numpy as np
import torch
from torch import nn


class Merging(nn.Module):
    """A low-rank update that is added into a frozen weight for as long as eval mode lasts."""

    def __init__(self, width):
        super().__init__()
        self.base = nn.Parameter(torch.randn(width, width) / width, requires_grad=False)
        self.a, self.b = nn.Parameter(torch.randn(width, 1)), nn.Parameter(torch.zeros(1, width))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.base.data.add_(self.a.data @ self.b.data, alpha=-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x @ self.base + (0 if self.merged else x @ self.a @ self.b)


class Bank(nn.Module):
    """Remembers each training batch's mean, in a buffer that grows in one of three ways."""

    def __init__(self, width, how):
        super().__init__()
        self.how = how
        self.register_buffer("rows", None if how == "from none" else torch.zeros(300, width))

    def forward(self, x):
        if self.training:
            row = x.detach().float().mean(0, keepdim=True)
            if self.how == "in place":
                self.rows.resize_(len(self.rows) + 1, x.shape[1])[-1:] = row
            else:
                self.rows = row if self.rows is None else torch.cat([self.rows, row])
        return x if self.rows is None else x - self.rows.mean(0).to(x.dtype)


class Precise(torch.optim.Optimizer):
    """Keeps float64 weights, an integer counter, an array and a word for each parameter."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                own = self.state[p]
                if not own:
                    own.update(exact=p.double(), count=torch.tensor(2**40), seen=np.zeros(1))
                    own["phase"] = "early"
                own["count"] += 1
                own["seen"] += len(own["phase"])
                rate = float(group["lr"]) * (1 + int(own["count"] % 2)) / own["seen"][0] ** 0.5
                p.copy_(own["exact"].sub_(p.grad.double(), alpha=rate))


class Several:
    """Optimizers behind one wrapper, with a state of its own layout."""

    def __init__(self, *inner):
        self.inner = inner

    @property
    def param_groups(self):
        return [group for each in self.inner for group in each.param_groups]

    def zero_grad(self):
        for each in self.inner:
            each.zero_grad()

    def step(self):
        for each in self.inner:
            each.step()

    def state_dict(self):
        return [each.state_dict() for each in self.inner]

    def load_state_dict(self, states):
        for each, state in zip(self.inner, states, strict=True):
            each.load_state_dict(state)


class Borrowing(torch.optim.Optimizer):
    """A wrapper that keeps references to its optimizer's groups and state."""

    def __init__(self, inner):
        self.inner, self.defaults = inner, inner.defaults
        self.param_groups, self.state = inner.param_groups, inner.state

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
