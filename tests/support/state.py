"""Small models with Python around them, and a way to run one script on plain and planned ones."""

import torch
from torch import nn

import ckptsolve
import fxmeta
from support.parity import whole


class Net(nn.Module):
    """`middle(net, hidden, *rest)` runs between its layers."""

    def __init__(self, middle=lambda net, h: h, **attributes):
        super().__init__()
        self.a, self.b, self.middle = nn.Linear(8, 8), nn.Linear(8, 8), middle
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *rest, **options):
        h = self.middle(self, self.a(x).tanh(), *rest, **options)
        return self.b(h.sin().exp()).tanh().square().mean()


def batch(rows=256):
    return torch.randn(rows, 8)


def unplanned(model, *args, **options):
    return model


def roomy(model, *args, **options):
    return ckptsolve.fit(
        model, args or (batch(),), **{"budget": "1GiB", "measure": False} | options
    )


def tight(model, *args, **options):
    """Close to the least budget, so that it recomputes."""
    args = args or (batch(),)
    options = {"solver": "rotor", "optimizer": None, "micro_batches": 1} | options
    try:
        return roomy(model, *args, budget=1, **options)
    except fxmeta.BudgetError as error:
        return roomy(model, *args, budget=error.minimum_bytes + 4096, **options)


def step(model, *args, extra=lambda: 0, **kwargs):
    """The loss and the gradients of one step, on a batch that doesn't move the generator."""
    x = torch.randn(256, 8, generator=torch.Generator().manual_seed(len(args) + 7))
    loss = model(*(args or (x,)), **kwargs) + extra()
    loss.backward()
    gradients = {n: whole(p.grad) for n, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return loss.detach(), gradients


def assert_as_plain(script, plan):
    """`script(plan)` yields the same with `plan` as with a model that is left alone."""
    seen = []
    for each in (unplanned, plan):

        def seeded(model, *args, each=each, **options):
            with torch.random.fork_rng():
                return each(model, *args, **options)

        torch.manual_seed(0)
        seen.append([_frozen(value) for value in script(seeded)])
    assert seen[0]
    for index, (want, got) in enumerate(zip(*seen, strict=True)):
        torch.testing.assert_close(got, want, msg=lambda text, i=index: f"Value {i}: {text}")


def _frozen(value):
    if isinstance(value, dict):
        return {key: _frozen(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_frozen(part) for part in value]
    if isinstance(value, torch.Tensor):
        assert type(whole(value)) in (torch.Tensor, nn.Parameter)
        return whole(value).detach().clone()
    return value
