"""What a plan says of itself, as text and as a page."""

import dataclasses
import functools
import re

import pytest
import torch
from torch import nn

import shardruntime
from fxmeta import BudgetError
from fxmeta.hardware import format_bytes
from shardruntime.plans import few_words, sentence, workload_of
from shardruntime.plans.report import BANDS, WORK
from shardsolve import Cluster
from shardsolve.search import ShardingSearch
from support.models import on_meta

WIDTH, LAYERS, ROWS = 1024, 4, 2**16


@functools.cache
def planned(strategy, budget=None):
    example = on_meta("mlp", layers=LAYERS, width=WIDTH, rows=ROWS)
    options = dict(strategy=strategy, budget=budget, solver="rotor")
    return shardruntime.plan(*example, mesh=2, cluster="h100", **options)


@pytest.fixture
def tight():
    return planned("fsdp", "1200MiB")


def line(plan, label):
    return re.search(rf"^{label} +(.*)", str(plan), re.MULTILINE)[1]


@pytest.mark.parametrize(
    ("strategy", "name"), [("data", "Data parallel"), ("tensor", "Tensor parallel")]
)
def test_the_sentence_names_the_sharding(strategy, name):
    assert str(planned(strategy)).startswith(f"{name} over 2 GPUs, with nothing recomputed.\n")


@pytest.mark.parametrize(
    ("mesh", "axes", "subject", "mix"),
    [
        ((1,), [{"whole": 1}], "One GPU", None),
        ((2, 4), [{"fsdp": 0.99, "data": 0.01}, {"fsdp": 1}], "FSDP over 8 GPUs", None),
        ((4, 1), [{"data": 1}, {"whole": 1}], "Data parallel over 4 GPUs", None),
        (
            (2, 8),
            [{"fsdp": 1}, {"tensor": 0.8, "sequence": 0.2}],
            "2-way FSDP and mostly 8-way tensor parallel over 16 GPUs",
            "8-way: tensor parallel for 80% of the weights and sequence parallel for 20%",
        ),
        (
            (2,),
            [{"data": 0.25, "fsdp": 0.4, "tensor": 0.35}],
            "Partly FSDP over 2 GPUs",
            "FSDP for 40% of the weights, tensor parallel for 35% and data parallel for 25%",
        ),
    ],
)
def test_the_sentence_tells_axes_and_mixes_apart(mesh, axes, subject, mix):
    made = planned("data")
    made = dataclasses.replace(made, mesh=mesh, explanation=made.explanation | {"axes": axes})
    assert sentence(made) == f"{subject}, with nothing recomputed."
    assert line(made, "Sharding") == mix if mix else "Sharding" not in str(made)


def test_one_long_row_is_split_by_positions_and_counted_in_tokens():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(64, 512), *(nn.Linear(512, 512) for _ in range(2)))
        tokens = torch.zeros(1, 2**18, dtype=torch.long)
    # The step is so short that launching it would set the pace, and nothing would be split.
    cluster = Cluster.from_dict({"base": "h100", "device": {"base": "h100", "dispatch": 0}})
    made = shardruntime.plan(
        model, (tokens,), mesh=2, cluster=cluster, precision="bf16", output=torch.mean
    )
    assert "sequence" in few_words(made) and "tokens/s" in line(made, "Predicted")
    assert line(made, "Batch").startswith("1 row of 262,144 tokens")
    assert line(made, "Dtypes") == "weights float32, compute bfloat16, optimizer state float32"
    assert line(made, "Optimizer") == "AdamW"


def test_the_figures_are_those_worked_out_by_hand(tight):
    # Three products for each linear layer, but none for the gradient of the model's input.
    flops = (3 * 2 * LAYERS - 1) * 2 * ROWS * WIDTH * 2 * WIDTH
    mfu = flops / (2 * tight.seconds * tight.cluster.device.flop_rate(torch.bfloat16))
    assert workload_of(tight).mfu(tight.seconds, tight.cluster.device, 2) == pytest.approx(mfu)
    rate = re.search(rf"([\d,]+) samples/s .* {mfu:.0%} MFU", line(tight, "Predicted"))[1]
    assert int(rate.replace(",", "")) == pytest.approx(ROWS / tight.seconds, rel=0.005)
    assert line(tight, "Dtypes").endswith("optimizer state bfloat16")
    assert "16 bits" in line(tight, "Optimizer")
    assert line(tight, "Hardware") == "2 x h100, with 79.0 GiB each; the budget is 1.17 GiB each"


def test_the_share_that_is_recomputed_is_what_the_timeline_has(tight):
    seconds = dict.fromkeys(WORK, 0.0)
    for start, end, kind, _ in tight.explanation["timeline"]["compute"]:
        seconds[kind] += end - start
    said = re.match(r"FSDP over 2 GPUs, with (\d+)% of forward recomputed\.", str(tight))[1]
    # The timeline's bars include the gathers of weights, which the share leaves out.
    assert int(said) / 100 == pytest.approx(seconds["recompute"] / seconds["forward"], abs=0.03)


@pytest.mark.parametrize("options", [("data",), ("tensor",), ("fsdp", "1200MiB")])
def test_the_legend_has_every_column_and_symbol_of_the_table(options):
    _, _, table, legend, _ = str(planned(*options)).split("\n\n")
    headings, *rows = table.splitlines()
    explained = set(re.findall(r"(\S+) = ", legend))
    cells = " ".join(row.partition(" ")[2] for row in rows)
    symbols = re.findall(r"\dx|A2A|S\d|[A-Z]+|\*", cells)
    families = {re.sub(r"S\d", "Sn", re.sub(r"\dx", "4x", symbol)) for symbol in symbols}
    assert len(families) > 2 and families | {*headings.split(), "MFU"} <= explained


def test_only_a_weight_that_is_gathered_is_marked_as_gathered_again(monkeypatch):
    def with_all_marked(*args, sharding=ShardingSearch.sharding):
        """For a weight that is never gathered the mark is free, so the solver may set it."""
        found = sharding(*args)
        return dataclasses.replace(found, regathered=frozenset(found.stored))

    monkeypatch.setattr(ShardingSearch, "sharding", with_all_marked)
    monkeypatch.setattr("shardruntime.planner.planning._cache_key", lambda *_: None)
    example = on_meta("mlp", layers=1, width=WIDTH, rows=ROWS)
    options = dict(mesh=2, cluster="h100", strategy="tensor", solver="rotor", micro_batches=1)
    with pytest.raises(BudgetError) as refusal:
        shardruntime.plan(*example, budget=1, **options)
    made = shardruntime.plan(*example, budget=refusal.value.minimum_bytes, **options)
    block = made.explanation["blocks"][0]
    marked = sum(count for layout, count in block["stored"].items() if "*" in layout)
    assert made.decisions["sharding"]["regathered"]
    assert marked <= block["forward"].get("all_gather", 0) < len(made.layouts)


def test_the_kinds_of_memory_add_up_to_the_curve(tight):
    kinds, curve = tight.explanation["memory_by_kind"], tight.explanation["timeline"]["memory"]
    assert list(map(sum, zip(*kinds.values(), strict=True))) == [nbytes for _, nbytes in curve]
    assert max(nbytes for _, nbytes in curve) == tight.peak_bytes
    assert min(map(min, kinds.values())) >= 0 and kinds.keys() <= BANDS.keys()
    assert kinds["recomputed"][0] == 0 < max(kinds["recomputed"])
    assert "recomputed" not in planned("data").explanation["memory_by_kind"]


def test_the_report_stacks_the_kinds_and_colours_recomputation(tight):
    page, kinds = tight.to_html(), tight.explanation["memory_by_kind"]
    bands = re.findall(r'<polygon points="([^"]+)" fill="(#\w+)"><title>([^:]+):', page)
    colours = {kind: colour for _, colour, kind in bands}
    assert colours.keys() == kinds.keys() and len(set(colours.values())) == len(kinds)
    heights = [float(point.split(",")[1]) for points, *_ in bands for point in points.split()]
    budget = float(re.search(r'<polyline points="\S+,(\S+) [^>]+dasharray', page)[1])
    drawn = (max(heights) - min(heights)) / (max(heights) - budget)
    assert drawn == pytest.approx(tight.peak_bytes / tight.budget, rel=1e-3)
    bars = set(re.findall(r'fill="(#\w+)"><title>(\w+) [^<]*</title></rect>', page))
    assert {kind for colour, kind in bars if colour == colours["recomputed"]} == {"recompute"}
    assert f"budget {format_bytes(tight.budget)}" in page


def test_a_pipeline_shows_its_stages_and_its_bubble():
    example = on_meta("mlp", layers=8, width=WIDTH, rows=ROWS)
    made = shardruntime.plan(*example, mesh=4, cluster="h100", strategy="pipeline", micro_batches=8)
    text, page, facts = str(made), made.to_html(), made.explanation
    assert text.startswith("Pipeline parallel over 4 GPUs, with 8 micro-batches")
    assert [stage["in_flight"] for stage in facts["pipeline"]["stages"]] == [4, 3, 2, 1]
    assert 3 / 11 <= facts["pipeline"]["bubble"] < 0.6
    bubble = f"4 stages in 1F1B order, with a bubble of {facts['pipeline']['bubble']:.0%}"
    assert bubble in text and bubble in page and page.count("of micro-batch") == 2 * 4 * 8
    kinds, curve = facts["memory_by_kind"], facts["timeline"]["memory"]
    assert list(map(sum, zip(*kinds.values(), strict=True))) == [nbytes for _, nbytes in curve]
    assert 0.8 * made.peak_bytes < max(nbytes for _, nbytes in curve) <= made.peak_bytes
