import dataclasses
import json
import os
import re
import warnings
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from torch import nn

import fxmeta
import shardruntime
from ckptsolve.offloading import placement_of
from shardruntime import Plan
from shardsolve.search import search
from support.experts import windowed_experts
from support.models import BUILDERS
from support.offloading import tightest, wide
from support.parity import assert_same_step, pair, sliced
from support.ranks import on_ranks

FIXTURES = Path(__file__).with_name("files")


@pytest.fixture(scope="module", params=sorted(path.name for path in FIXTURES.iterdir()))
def saved(request):
    return Plan.load(FIXTURES / request.param)


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir()))
@on_ranks(2)
def test_a_stored_plan_of_each_version_runs_with_no_search(name):
    """Each file is `plan(mlp(layers=6, rows=256), mesh=2, strategy="fsdp")` for little memory.

    From version 5 it has four micro-batches: in a pipeline, and in version 6 with `offload="all"`.
    Version 7 is of `windowed_experts()`, with tokens sent to experts and a ring under a tiled mask.
    """
    example, plain = pair("mlp", layers=6, rows=256)
    if name == "version-7.json":
        example, plain = windowed_experts(), windowed_experts().model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "solve_ilp", None)
        module = shardruntime.parallelize(*example, plan=FIXTURES / name, measure=False)
    assert module.plan == Plan.load(FIXTURES / name)
    assert_same_step(module, plain, example)


@on_ranks(2)
def test_a_plan_made_on_meta_for_gpus_runs_here():
    example, plain = pair("llama", layers=1)
    with torch.device("meta"):
        planned = pair("llama", layers=1)[0]
    made = shardruntime.plan(*planned, mesh=2, cluster="h100", strategy="tensor")
    module = shardruntime.parallelize(*example, plan=made)
    assert_same_step(module, plain, example)
    assert_same_step(module.eval(), plain.eval(), example)


@on_ranks(2)
def test_a_plan_that_would_exceed_the_budget_here_is_scheduled_again():
    example, plain = pair("mlp", layers=6, rows=256)
    made = shardruntime.plan(*example, mesh=2, cluster="cpu", strategy="fsdp")
    budget = int(0.7 * made.peak_bytes)
    with pytest.warns(UserWarning) if torch.distributed.get_rank() == 0 else torch.enable_grad():
        module = shardruntime.parallelize(*example, plan=made, budget=budget)
    assert module.plan.peak_bytes <= budget and module.plan.layouts == made.layouts
    assert_same_step(module, plain, example)


@on_ranks(2)
def test_a_plan_that_offloads_weights_keeps_them_there_and_is_refused_without_offloading():
    example, plain = wide()
    made = tightest(partial(shardruntime.plan, mesh=2, cluster="cpu", offload="all"), example, 2)
    with pytest.raises(ValueError, match="made for offload='all'"):
        shardruntime.parallelize(*example, plan=made, offload="none")
    module = shardruntime.parallelize(*example, plan=made, measure=False)
    assert module.plan == made and made.offloaded["weights"]
    assert placement_of(dict(module.named_parameters())).to_dict() == made.offloaded
    assert_same_step(module, plain, example)
    memory, kinds = made.explanation["timeline"]["memory"], made.explanation["memory_by_kind"]
    totals = [nbytes for _, nbytes in memory]
    assert totals == list(map(sum, zip(*kinds.values(), strict=True)))
    assert max(totals) == made.peak_bytes


def replanned(example, saved):
    """Rank 0 plans, and so is the one that warns."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        module = shardruntime.parallelize(*example, plan=saved, measure=False)
    assert torch.distributed.get_rank() or "runs other ops" in str(seen[0].message)
    assert module.plan.layouts == saved.layouts and module.plan.peak_bytes <= saved.budget
    return module


@pytest.mark.parametrize("name", [f"version-{n}.json" for n in range(1, 7)])
@on_ranks(2)
def test_a_stored_plan_whose_graph_has_changed_keeps_its_layouts(name):
    example, plain = pair("mlp", layers=6, rows=256)
    example.model.blocks[0][1], plain.blocks[0][1] = nn.ReLU(), nn.ReLU()
    assert_same_step(replanned(example, Plan.load(FIXTURES / name)), plain, example)


@on_ranks(2)
def test_a_plan_does_not_depend_on_the_names_of_nodes():
    def capture_with_other_names(*args, **kwargs):
        graph = capture(*args, **kwargs)
        for index, node in enumerate(graph.graph.nodes):
            node.name = f"renamed_{index}"
        return graph

    capture, path = fxmeta.capture, FIXTURES / "version-2.json"
    example, plain = pair("mlp", layers=6, rows=256)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setattr(fxmeta, "capture", capture_with_other_names)
        patch.setattr(search, "solve_ilp", None)
        module = shardruntime.parallelize(*example, plan=path, measure=False)
    assert module.plan == Plan.load(path)
    assert_same_step(module, plain, example)


@on_ranks(2)
def test_an_added_op_leaves_the_other_ops_their_strategies():
    """A new search would not split such small products."""
    example, plain = pair("mlp")
    made = shardruntime.plan(*example, mesh=2, cluster="cpu", strategy="tensor")
    made = dataclasses.replace(made, strategy="auto")
    for model in (example.model, plain):
        model.blocks[0][1] = nn.Sequential(nn.GELU(), nn.GELU())
    module = replanned(example, made)
    before, after = (plan.decisions["sharding"]["strategies"] for plan in (made, module.plan))
    assert before.keys() - after.keys() == {"blocks.0.1:gelu:1"}
    assert all(after[key] == before[key] != ["R"] for key in before if ":linear:" in key)
    assert_same_step(module, plain, example)


@on_ranks(2)
def test_a_plan_for_something_else_is_refused_with_the_cause():
    example, _ = pair("mlp", layers=6, rows=256)
    path = FIXTURES / "version-1.json"
    for call, options, message in [
        (pair("mlp", layers=5, rows=256)[0], {}, "another model"),
        (sliced(example, slice(128)), {}, r"another shape .*\[256, 32\]"),
        (example, {"mesh": (1, 2)}, r"the mesh \(2,\)"),
        (example, {"batch": "local"}, "batch='global'"),
        (example, {"accumulate": True}, "accumulate"),
    ]:
        with pytest.raises(ValueError, match=message):
            shardruntime.parallelize(*call, plan=path, **options)


def test_a_file_gives_the_plan_back_also_once_reformatted(saved, tmp_path):
    saved.save(path := tmp_path / "plan.json")
    assert Plan.load(path) == saved
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True)
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert Plan.load(path) == saved


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut off"),
        (lambda text: text.replace('"S0"', '"S1"', 1), "edited"),
        (lambda text: text.replace('"version":', '"version":9'), "newer"),
        (lambda text: "[]", "not a plan"),
        (lambda text: "", "not a plan"),
        (lambda text: "[" * 10**5, "not a plan"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(saved, tmp_path, damage, message):
    saved.save(path := tmp_path / "plan.json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=message):
        Plan.load(path)


def test_a_file_beyond_the_limits_is_refused(tmp_path):
    path = tmp_path / "plan.json"
    for text, message in [
        ("[]," * 10**6, "more values"),
        ("[" * 40 + "]" * 40, "nesting"),
        ("9" * 200, "digits"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            Plan.load(path)
    os.truncate(path, 64 * 2**20 + 1)
    with pytest.raises(ValueError, match="64 MiB"):
        Plan.load(path)


def test_a_failed_write_keeps_the_old_file(saved, tmp_path, monkeypatch):
    (path := tmp_path / "plan.json").write_text("old")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        saved.save(path)
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]


def test_a_plan_of_each_version_says_what_it_does(saved):
    text, page = str(saved), saved.to_html()
    opening = text.partition("\n")[0]
    if saved.version == 7:
        assert all(word in text for word in ("expert parallel", "ring", "even routing", "P2P"))
        return
    kind = "FSDP over 2 CPU ranks, with"
    if saved.version == 5:
        kind = "Pipeline parallel over 2 CPU ranks, with 4 micro-batches and"
    if saved.version == 6:
        kind += " 4 micro-batches,"
        assert "off the device" in opening and "a step fetches" in text
    assert re.match(rf"{kind} \d+% of forward recomputed", opening)
    assert f"<h1>{opening}</h1>" in page and "256 samples" in text and "samples/s" in text
    # What an older file lacks is not made up.
    assert ("AdamW" in text) == ("% MFU" in text) == ("unknown" not in text) == (saved.version > 2)


def test_a_printed_plan_fits_a_screen():
    with torch.device("meta"):
        example = BUILDERS["llama"](layers=6)
    lines = str(shardruntime.plan(*example, mesh=2, cluster="h100")).splitlines()
    assert len(lines) <= 32 and max(map(len, lines)) <= 132
    assert [line.split()[0] for line in lines[-4:-1]] == ["data", "fsdp", "tensor"]


def test_names_from_the_model_stay_text():
    name = "</td></title><script>alert(1)</script>\x1b[2J\"'"
    model = type(name, (nn.Sequential,), {})()
    model.add_module(name, nn.Linear(8, 8))
    made = shardruntime.plan(model, (torch.randn(4, 8),), mesh=2, cluster="h100")
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(made.to_html())
    assert {"svg", "table"} <= tags and not tags & {"script", "link", "img"}
    assert name in texts and "\x1b" not in str(made)


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir()))
def test_a_stored_plan_is_saved_again_as_it_was(name):
    again = json.loads(json.dumps(Plan.load(FIXTURES / name).to_dict()))
    assert again == json.loads((FIXTURES / name).read_text())


@on_ranks(2)
def test_a_plan_from_before_norms_were_fused_runs_as_it_was_made():
    example = BUILDERS["llama"](layers=1)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("fuse_norms", "join_slices", "group_keys"):
            patch.setattr(f"fxmeta.tracing.activations.{name}", lambda graph: graph)
        made = shardruntime.plan(*example, mesh=2, cluster="cpu", strategy="fsdp")
    newer = "fused_norms", "grouped_keys"
    decisions = {key: value for key, value in made.decisions.items() if key not in newer}
    old = Plan.from_dict(dataclasses.replace(made, decisions=decisions, version=3).to_dict())
    module = shardruntime.parallelize(*example, plan=old, measure=False)
    assert module.plan == old
    assert_same_step(module, BUILDERS["llama"](layers=1).model, example)


@on_ranks(2)
def test_only_a_plan_for_cpus_groups_keys_under_a_mask_and_each_runs_anywhere():
    ops = set()
    for cluster in ("cpu", "h100"):
        example, plain = pair("llama", layers=1)
        made = shardruntime.plan(*example, mesh=2, cluster=cluster, strategy="tensor")
        assert made.decisions["grouped_keys"] == (cluster == "cpu")
        ops.add(repr(made.model))
        module = shardruntime.parallelize(*example, plan=made, budget="1GiB", measure=False)
        assert_same_step(module, plain, example)
    assert len(ops) == 2


@on_ranks(2)
def test_a_plan_whose_bucket_would_leave_without_a_gradient_is_made_again():
    example, plain = pair("mlp", layers=6, width=256)
    made = shardruntime.plan(*example, mesh=2, cluster="cpu", strategy="data")
    buckets = [[b, start - 2 * b, *rest] for b, start, *rest in made.decisions["buckets"]]
    early = dataclasses.replace(made, decisions={**made.decisions, "buckets": buckets})
    assert_same_step(replanned(example, early), plain, example)
