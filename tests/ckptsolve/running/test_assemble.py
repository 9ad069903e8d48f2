"""The passes composed by hand on one device, with no other package."""

import copy

import pytest
import torch

import ckptsolve
import fxmeta
from ckptsolve.offloading.opening import open_link
from support.models import BUILDERS
from support.parity import assert_same_step, pair, sliced, train


def solved(example, share, **options):
    stages = ckptsolve.linearize(fxmeta.annotate(fxmeta.capture(*example), measure=True))
    whole = ckptsolve.solve(stages, budget=2**40, **options).peak_bytes
    return ckptsolve.solve(stages, budget=int(share * whole), **options)


def test_it_runs_a_solved_plan_within_its_budget():
    others = fxmeta.measure_peak(lambda: None)
    example = BUILDERS["mlp"](layers=8, rows=512)
    plan = solved(example, 0.5)
    module = ckptsolve.assemble(example.model, plan)
    assert module.plan is plan and isinstance(plan, fxmeta.StepPlan) and plan.recomputed_seconds
    optimizer = torch.optim.AdamW(module.parameters())
    peak = fxmeta.measure_peak(lambda: train(module, example, optimizer)) - others
    assert 0.95 * plan.peak_bytes <= peak <= plan.budget
    plain = copy.deepcopy(example.model)
    assert_same_step(module, plain, example)
    assert_same_step(module, plain, sliced(example, slice(1)))


@pytest.mark.filterwarnings("ignore:the scratch folder")
def test_it_offloads_to_the_scratch_folder(tmp_path):
    example, plain = pair("mlp", layers=8, rows=512)
    plan = solved(example, 0.5, solver="pofo", bandwidth=1e13)
    assert_same_step(ckptsolve.assemble(example.model, plan, scratch_dir=tmp_path), plain, example)
    assert open_link("cpu", tmp_path).reserved_bytes > 0


def test_calls_that_the_graph_does_not_cover_are_refused():
    example = BUILDERS["mlp"]()
    module = ckptsolve.assemble(example.model, solved(example, 1))
    with pytest.raises(ValueError, match="assembled from one graph"):
        BUILDERS["mlp"](rows=9).loss(module)
    with pytest.raises(ValueError, match="assembled from one graph"):
        example.loss(module.eval())


def test_a_model_that_the_plan_is_not_for_is_refused():
    example = BUILDERS["mlp"]()
    example.model.blocks[1].requires_grad_(False)
    plan = solved(example, 1)
    with pytest.raises(ValueError, match=r"blocks\.0\.0\.weight is torch\.float32\[32, 16\]"):
        ckptsolve.assemble(BUILDERS["mlp"](width=16).model, plan)
    with pytest.raises(ValueError, match="captured from another model"):
        ckptsolve.assemble(copy.deepcopy(example.model), plan)
    with pytest.raises(ValueError, match="training changed from True to False"):
        ckptsolve.assemble(example.model.eval(), plan)
    example.model.train().blocks[2][1].approximate = "tanh"
    with pytest.raises(ValueError, match=r"blocks\.2\.1\.approximate changed from 'none'"):
        ckptsolve.assemble(example.model, plan)
    with pytest.raises(ValueError, match=r"blocks\.1\.0\.weight .* not trained in the graph"):
        ckptsolve.assemble(example.model.train().requires_grad_(), plan)
