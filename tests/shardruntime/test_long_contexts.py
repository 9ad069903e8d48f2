"""Rows that are split by position, on real ranks."""

import copy
from functools import partial

import pytest
import torch

import ckptsolve
import fxmeta
import shardruntime
from support.forcing import forced, least_budget
from support.models import llama, long_rows, only_loss
from support.parity import assert_same_step, in_float64, sliced, train
from support.ranks import on_ranks, parallel

WAYS = {"q+k": "ring", "q": "gathered"}


def planned(example, *ways, masks_from=8, **options):
    plain = copy.deepcopy(example.model)
    with forced(attention=ways, masks_from=masks_from):
        module = parallel(example, **{"micro_batches": 1} | options)
    assert set(module.plan.explanation["ops"]) >= {WAYS[way] for way in ways if way in WAYS}
    return module, plain


@pytest.mark.parametrize(
    ("kind", "rows", "way"),
    [("causal", 1, "q+k"), ("packed window", 3, "q+k"), ("padded", 3, "q"), ("packed", 1, "h")],
)
@on_ranks(2)
def test_the_numbers_are_those_of_one_process(kind, rows, way):
    example = in_float64(long_rows(kind, rows))
    module, plain = planned(example, way)
    assert ("tiled" in module.plan.explanation["ops"]) == (kind != "causal")
    assert_same_step(module, plain, example)
    assert_same_step(module, plain, sliced(example, length=22))


@on_ranks(4)
def test_a_ring_runs_in_the_micro_batches_of_a_pipeline():
    example = in_float64(long_rows("window", rows=2, layers=2))
    options = dict(mesh=(2, 2), strategy="pipeline", micro_batches=2, output=only_loss)
    module, plain = planned(example, "R", "q+k", **options)
    assert (module.plan.pipeline_stages, module.plan.micro_batches) == (2, 2)
    assert_same_step(module, plain, example)


@pytest.mark.parametrize(("kind", "way"), [("causal", "q"), ("packed window", "q+k")])
@on_ranks(2)
def test_the_least_budget_holds_and_is_far_below_a_dense_mask(kind, way):
    others = fxmeta.measure_peak(lambda: None)
    example = long_rows(kind, length=3072, layers=2)
    options = dict(masks_from=512, measure=True, solver="rotor", output=only_loss)
    budget = least_budget(partial(planned, example, way, **options))
    module, plain = planned(example, way, budget=budget, **options)
    assert budget < 3072**2 and module.plan.explanation["recomputed_share"] > 0
    assert_same_step(module, plain, example)
    del plain
    optimizer = torch.optim.AdamW(module.parameters())
    peak = fxmeta.measure_peak(lambda: train(module, example, optimizer)) - others
    assert 0.7 * budget < peak <= budget, (peak, budget)


def test_fit_tiles_a_long_mask_also_in_micro_batches():
    example = in_float64(long_rows("packed window", rows=4))
    plain = copy.deepcopy(example.model)
    with forced(masks_from=8):
        module = ckptsolve.fit(
            *example, budget="1GiB", micro_batches=2, measure=False, output=only_loss
        )
    assert "masked_attention" in str(module.plan.stages.graph.graph)
    assert_same_step(module, plain, example)


def test_a_long_causal_row_keeps_the_flash_kernel_and_splits_its_heads():
    """Its mask, of 2 ** 34 elements, is too large to compute."""
    with torch.device("meta"):
        example = llama(
            layers=1, width=4096, heads=32, kv_heads=8, rows=1, length=2**17, padded=False,
            use_cache=False,
        )  # fmt: skip
    options = dict(mesh=8, cluster="h100", precision="bf16", output=only_loss)
    made = shardruntime.plan(*example, **options)
    ways = made.decisions["sharding"]["strategies"]
    assert ways["model.layers.0.self_attn:scaled_dot_product_attention:1"] == ["/h"]
    assert made.peak_bytes < 2**34
