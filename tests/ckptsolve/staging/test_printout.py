"""What a plan for one device says of itself, and what its memory consists of."""

import re

import pytest
from torch.utils.flop_counter import FlopCounterMode

import ckptsolve
from ckptsolve.staging import memory_by_kind
from support.models import mlp

ROWS, WIDTH, LAYERS = 512, 32, 6


@pytest.mark.parametrize(
    ("solver", "accumulate"), [("rotor", False), ("rotor", True), ("pofo", False)]
)
def test_the_kinds_of_memory_add_up_to_each_steps_peak(solver, accumulate):
    example = mlp(layers=LAYERS, rows=ROWS)
    options = dict(solver=solver, accumulate=accumulate, measure=False)
    plan = ckptsolve.fit(*example, budget="1200KiB", **options).plan
    *steps, stepping = memory_by_kind(plan)
    assert [kinds.total() for kinds in steps] == [step.peak_bytes for step in plan.steps]
    weights = sum(weight.nbytes for weight in example.model.parameters())
    assert stepping["weights"] == stepping["gradients"] == weights
    assert steps[0]["gradients"] == weights * accumulate and not stepping["recomputed"]
    assert bool(plan.transfers) == (solver == "pofo") == ("offloaded" in str(plan))


def test_the_printout_tells_what_really_runs_again():
    def flops(module):
        with FlopCounterMode(display=False) as counter:
            example.loss(module).backward()
        return counter.get_total_flops()

    example = mlp(layers=LAYERS, rows=ROWS)
    module = ckptsolve.fit(*example, budget="1200KiB", solver="rotor", measure=False)
    text, forward = str(module.plan), 2 * LAYERS * 2 * ROWS * WIDTH * 2 * WIDTH
    said = re.match(r"One device, with (\d+)% of forward recomputed\.\n", text)[1]
    # The share is of time, which the activations and the loss take too.
    assert int(said) / 100 == pytest.approx((flops(module) - flops(None)) / forward, abs=0.1)
    assert "512 samples" in text and "the budget is 1.17 MiB" in text and "% MFU" in text
    _, _, schedule, legend = text.split("\n\n")
    used = set(re.findall(r"[a-z]+", schedule.partition(":")[2]))
    assert used <= {line.split()[0] for line in legend.splitlines()}
