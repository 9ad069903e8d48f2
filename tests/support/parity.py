"""Compares a planned module with plain PyTorch."""

import copy

import torch
from torch.distributed.tensor import DTensor

from support.models import BUILDERS, Example


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def count_plans(module):
    return len({variant.runner for variant in module._dispatcher.variants})


def in_float64(example):
    def widened(value):
        is_real = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.double() if is_real else value

    kwargs = {name: widened(value) for name, value in example.kwargs.items()}
    return Example(example.model.double(), tuple(map(widened, example.args)), kwargs)


def pair(name, **sizes):
    """An example in float64, and a copy of its model to train as it is."""
    example = in_float64(BUILDERS[name](**sizes))
    return example, copy.deepcopy(example.model)


def sliced(example, rows=slice(None), length=None):
    """The example with some of its rows and, for tokens, a shorter length."""

    def cut(tensor):
        tensor = tensor[rows]
        return (
            tensor if tensor.is_floating_point() or tensor.ndim < 2 else tensor[:, :length].clone()
        )

    kwargs = {name: cut(value) for name, value in example.kwargs.items()}
    return Example(example.model, tuple(map(cut, example.args)), kwargs)


def assert_close(got, want, name="", tolerance=None):
    """Relative to the whole tensor. Hugging Face models take losses and norms in float32."""
    got, want = whole(got), whole(want)
    assert got.shape == want.shape and got.dtype == want.dtype, name
    tolerance = tolerance or (2e-6 if want.dtype == torch.float64 else 1e-4)
    error = (got.double() - want.double()).norm()
    assert error <= tolerance * (want.double().norm() + 1e-3), f"{name} is off by {error:.2g}"


def assert_same_gradients(module, plain, tolerance=None):
    got, want = dict(module.named_parameters()), dict(plain.named_parameters())
    assert list(got) == list(want)
    for name, parameter in want.items():
        assert (got[name].grad is None) == (parameter.grad is None), name
        if parameter.grad is not None:
            assert_close(got[name].grad, parameter.grad, f"the gradient of {name}", tolerance)


def assert_same_state(module, plain, tolerance=None):
    got, want = module.state_dict(), plain.state_dict()
    assert list(got) == list(want)
    for name in want:
        assert_close(got[name], want[name], name, tolerance)


def assert_same_step(module, plain, example, own=None):
    """One forward and backward. `own` is this rank's part of the example, if it has one."""
    losses = (own or example).loss(module), example.loss(plain)
    for loss in losses:
        loss.backward()
    assert_close(*losses, "the loss")
    assert_same_gradients(module, plain)
    assert_same_state(module, plain)
    module.zero_grad()
    plain.zero_grad()


def train(module, example, optimizer, steps=1):
    losses = []
    for _ in range(steps):
        loss = example.loss(module)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)
