"""Optimizers as people write them, which do more than update each element on its own."""

import torch
from torch import optim


def adafactor_of_transformers(parameters, **options):
    from transformers.optimization import Adafactor

    return Adafactor(parameters, **options)


def muon_and_adamw(parameters):
    return [
        optim.Muon([p for p in parameters if p.ndim == 2], ns_steps=2),
        optim.AdamW([p for p in parameters if p.ndim != 2]),
    ]


def steps_of(made):
    """A function that steps one optimizer, or each in a list."""
    return lambda: [optimizer.step() for optimizer in (made if isinstance(made, list) else [made])]


class Noisy(optim.SGD):
    """Langevin dynamics."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            noise = torch.randn_like(p) + torch.randn(p.shape) * torch.rand(())
            p.add_(p.grad + noise, alpha=-0.01)


class Rowwise(optim.SGD):
    """It has a norm over all weights, tests values, and works through flat views."""

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        norm = torch.stack(torch._foreach_norm([p.grad for p in weights])).norm()
        for p in weights:
            flat = p.data.view(-1)
            p.mul_(0.9)
            if p.grad.isfinite().all():
                flat[::2] -= (p.grad / norm).reshape(-1)[::2] * p.grad.abs().max()
            p.data = p.data - (p.grad - p.grad.mean(0, keepdim=True)) * flat.median()
