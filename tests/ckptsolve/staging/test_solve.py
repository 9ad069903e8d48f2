"""The search over a graph's schedules."""

import itertools
import random

import pytest

import ckptsolve
import fxmeta
from ckptsolve.staging.branching import Branch, fastest_plan, smallest_plan
from support.models import BUILDERS, only_loss


def random_tree(draw, depth):
    """A tree with true bounds that are often loose, and all of its leaves."""
    if depth == 0:
        seconds, nbytes = draw.random(), draw.randrange(100)
        leaf = Branch(seconds, nbytes, plan=(seconds, nbytes))
        return leaf, [leaf.plan]
    children, found = zip(
        *(random_tree(draw, depth - 1) for _ in range(draw.randint(1, 4))), strict=True
    )
    leaves = list(itertools.chain(*found))
    seconds, nbytes = (draw.choice([0, 0.5, 1]) * min(axis) for axis in zip(*leaves, strict=True))
    return Branch(seconds, int(nbytes), lambda: children), leaves


@pytest.mark.parametrize("seed", range(5))
def test_branch_and_bound_equals_exhaustive_search(seed):
    root, leaves = random_tree(random.Random(seed), 4)
    for limit in range(100):
        fitting = [leaf for leaf in leaves if leaf[1] <= limit]
        assert fastest_plan(root, limit) == min(fitting, default=None)
    assert smallest_plan(root, measured=False)[1] == min(nbytes for _, nbytes in leaves)


@pytest.fixture(scope="module")
def stages():
    example = BUILDERS["gpt2"](layers=3, rows=8, length=64)
    return ckptsolve.linearize(fxmeta.annotate(fxmeta.capture(*example, output=only_loss)))


@pytest.mark.parametrize("solver", ["auto", "rotor", "chen"])
def test_a_larger_budget_is_never_slower(stages, solver):
    options = dict(solver=solver, bandwidth=2e10)
    with pytest.raises(fxmeta.BudgetError) as refusal:
        ckptsolve.solve(stages, budget=0, **options)
    least, most = refusal.value.minimum_bytes, ckptsolve.solve(stages, budget=2**40).peak_bytes
    with pytest.raises(fxmeta.BudgetError):
        ckptsolve.solve(stages, budget=least - 1, **options)
    budgets = [least + (most - least) * step // 8 for step in range(9)]
    plans = [ckptsolve.solve(stages, budget=budget, **options) for budget in budgets]
    assert all(p.peak_bytes <= p.budget == b for p, b in zip(plans, budgets, strict=True))
    assert all(a.seconds >= b.seconds for a, b in itertools.pairwise(plans))
    assert plans[0].seconds > plans[-1].seconds and plans[-1].keeps_everything
    assert any(plan.offloaded_bytes for plan in plans) == (solver == "auto")


def test_the_link_is_left_alone_if_everything_fits(stages):
    assert ckptsolve.solve(stages, budget=2**40, bandwidth=pytest.fail).keeps_everything
