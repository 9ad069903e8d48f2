"""What `optimizer=` functions that pick among the parameters cost, against real allocations."""

import pytest
import torch
from torch import nn, optim

import fxmeta
from support.optimizers import Rowwise, muon_and_adamw, steps_of


class Normalized(optim.SGD):
    """It holds a temporary of every weight at once, with no foreach op."""

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        norm = torch.cat([p.grad.flatten() for p in weights * 2]).norm()
        for p in weights:
            p.addcdiv_(p.grad, norm)


PICKERS = {
    "matrices": lambda weights: optim.AdamW([p for p in weights if p.ndim == 2]),
    "large": lambda weights: optim.AdamW([p for p in weights if p.numel() > 10**5], foreach=True),
    "last": lambda weights: optim.AdamW([weights[4], weights[5]]),
    "groups": lambda weights: optim.SGD(
        [{"params": weights[:2], "momentum": 0.9}, {"params": weights[2:]}]
    ),
    "several": muon_and_adamw,
    "factored": optim.Adafactor,
    "testing": Rowwise,
    "joining": Normalized,
}


def layers():
    square = (nn.Linear(256, 256) for _ in range(3))
    return nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 256), *square)


@pytest.mark.parametrize("name", PICKERS)
def test_the_peak_is_that_of_the_weights_that_are_picked(name):
    others = fxmeta.measure_peak(lambda: None)
    model, x = layers(), torch.randn(2, 256)
    predicted = fxmeta.profile(model, (x,), optimizer=PICKERS[name]).peak_bytes
    step = steps_of(PICKERS[name](list(model.parameters())))

    def iteration():
        model(x).sum().backward()
        step()
        model.zero_grad()

    # Not every CPU takes workspace for Muon's products in half precision.
    least = 0.85 if name == "several" else 0.99
    assert least <= (fxmeta.measure_peak(iteration) - others) / predicted <= 1.001


def test_a_function_must_return_optimizers():
    with pytest.raises(TypeError, match="must return an optimizer"):
        fxmeta.profile(layers(), (torch.randn(2, 256),), optimizer=lambda p: [{"params": p}])


def test_a_function_that_picks_nothing_gets_a_warning():
    model = layers()
    own = set(model[0].parameters())
    with pytest.warns(UserWarning, match="picks none"):
        fxmeta.profile(
            model, (torch.randn(2, 256),), optimizer=lambda ps: optim.AdamW([*own & {*ps}])
        )
