"""`offload="all"` on one device and on ranks, against plain PyTorch and real allocations."""

import copy
import functools
import gc
import io
import shutil
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fxmeta
import shardruntime
from ckptsolve.offloading import OffloadedTensor, moved_out, open_link, opening
from ckptsolve.offloading.cuda_link import CudaLink
from ckptsolve.placing import ELEMENTWISE_OPTIMIZERS
from fxmeta.hardware import Rise
from support.late_device import LateDevice
from support.models import only_loss
from support.offloading import (
    KINDS,
    advised_bytes,
    assert_all_kinds_are_offloaded,
    assert_runs_the_usual_script,
    assert_same_optimizer_state,
    fit,
    parallelize,
    refusal,
    tightest,
    usual_script,
    wide,
    with_model_copy,
)
from support.optimizers import Rowwise, muon_and_adamw, steps_of
from support.parity import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    pair,
    sliced,
    train,
)
from support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")


def held_bytes():
    return fxmeta.measure_peak(lambda: None)


def check_the_usual_script(wrap, share=1.0, **options):
    example, plain = wide()
    module = tightest(wrap, example, share, accumulate=True, **options)
    assert module.plan.offloaded["optimizer state"]
    assert_runs_the_usual_script(module, plain, example)
    return module


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("share", [1, 3])
def test_an_unchanged_script_gives_the_plain_numbers(share, micro_batches):
    check_the_usual_script(fit, share, micro_batches=micro_batches)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "fsdp"},
        {"strategy": "data", "share": 2},
        {"strategy": "tensor"},
        {"strategy": "fsdp", "micro_batches": 2},
        {"strategy": "data", "micro_batches": 2},
        {"strategy": "pipeline", "micro_batches": 2},
    ],
    ids=str,
)
@on_ranks(2)
def test_on_ranks_too(options):
    check_the_usual_script(parallelize, **options)


@on_ranks(2)
def test_a_language_model_with_tied_weights_and_unequal_rows():
    example, plain = pair("llama", width=64, hidden=256, rows=3, tie_word_embeddings=True)
    own = sliced(example, slice(0, 2) if dist.get_rank() == 0 else slice(2, 3))
    module = tightest(parallelize, own, batch="local", output=only_loss, accumulate=True)
    assert_all_kinds_are_offloaded(module)
    with module.no_sync():
        own.loss(module).backward()
    example.loss(plain).backward()
    assert_same_step(module, plain, example, own)


def check_the_budget(wrap, share, **options):
    others = held_bytes()
    example = wide(width=256, hidden=1024)[0]
    module = tightest(wrap, example, share, measure=True, **options)
    plan, optimizer = module.plan, optim.AdamW(module.parameters())

    def step():
        for _ in range(1 + plan.accumulate):
            example.loss(module).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    peaks = [fxmeta.measure_peak(step) - others for _ in range(2)]
    assert max(peaks) <= plan.budget
    assert 0.85 * plan.peak_bytes <= max(peaks) <= 1.02 * plan.peak_bytes
    assert plan.peak_bytes < 0.7 * 4 * sum(p.nbytes for p in module.parameters())


def test_the_budget_counts_the_weights_that_a_leaf_does_not_save():
    check_the_budget(fit, 1, leaves=[nn.Linear])


@pytest.mark.parametrize("options", [{}, {"accumulate": True}, {"micro_batches": 2}], ids=str)
@pytest.mark.parametrize("share", [1, 4])
def test_the_budget_is_the_real_peak(share, options):
    check_the_budget(fit, share, **options)


@pytest.mark.parametrize(
    "options",
    [{"accumulate": True}, {"micro_batches": 2}, {"strategy": "data"}, {"strategy": "tensor"}],
    ids=str,
)
@on_ranks(2)
def test_the_budget_is_the_real_peak_on_ranks(options):
    check_the_budget(parallelize, 1.5, **options)


def check_only_what_must_moves(wrap):
    example = wide()[0]
    least = refusal(wrap, example, offload="activations").minimum_bytes
    options = {"budget": 2 * least, "micro_batches": 1}
    roomy = wrap(*with_model_copy(example), **options)
    assert not any(roomy.plan.offloaded.values()) and roomy.plan.host_bytes == 0
    options["budget"] = int(0.8 * least)
    nearly = wrap(*example, **options).plan
    assert [kind for kind in KINDS if nearly.offloaded[kind]] == ["optimizer state"]
    assert len(nearly.offloaded["optimizer state"]) < len(list(example.model.parameters())) / 2


def test_only_what_must_moves():
    check_only_what_must_moves(fit)


@on_ranks(2)
def test_only_what_must_moves_on_ranks():
    check_only_what_must_moves(parallelize)


def check_the_advice(wrap, **options):
    example = wide()[0]
    error = refusal(wrap, example, offload="activations", **options)
    assert 'With offload="all", ' in str(error)
    assert advised_bytes(error) < error.minimum_bytes
    assert wrap(*example, budget=advised_bytes(error), **options).plan.host_bytes


def test_a_refusal_says_what_offloading_needs():
    check_the_advice(fit)


@pytest.mark.parametrize("options", [{}, {"micro_batches": 2}, {"strategy": "pipeline"}], ids=str)
@on_ranks(2)
def test_a_refusal_says_what_offloading_needs_on_ranks(options):
    check_the_advice(parallelize, **options)


def test_too_little_host_memory_is_named():
    example = wide()[0]
    least = refusal(fit, example).minimum_bytes
    error = refusal(fit, example, budget=least, host_budget="1MiB")
    assert "The host_budget is 1.00 MiB" in str(error) and advised_bytes(error) == least
    assert fit(*example, budget=error.minimum_bytes, host_budget="1MiB").plan.host_bytes <= 2**20


@on_ranks(2)
def test_a_full_disk_on_one_rank_is_an_error_on_all_and_leaves_the_model(tmp_path):
    example, plain = wide()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="too full"):
        if dist.get_rank() == 1:
            patch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1000))
        tightest(parallelize, example, scratch_dir=tmp_path, host_budget="1GiB")
    assert_same_step(example.model, plain, example)


def test_frozen_weights_travel_one_way():
    example, plain = wide()
    for model in (example.model, plain):
        for p in model.parameters():
            p.requires_grad_(p.ndim == 1)
    module = tightest(fit, example, 1.3)
    away = [p for p in module.parameters() if isinstance(p, OffloadedTensor) and p.ndim > 1]
    writes = [p.block.writes for p in away]
    assert_runs_the_usual_script(module, plain, example)
    assert len(away) > 4 and [p.block.writes for p in away] == writes


OPTIMIZERS = {
    **{kind.__name__: functools.partial(kind, lr=1e-3) for kind in ELEMENTWISE_OPTIMIZERS},
    "momentum": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "amsgrad": functools.partial(optim.Adam, amsgrad=True, foreach=True),
    "fused": functools.partial(optim.AdamW, fused=True),
    "Adafactor": optim.Adafactor,
    "Muon": muon_and_adamw,
}


def check_optimizers(wrap, names):
    example, plain = wide(layers=2)
    module = tightest(wrap, example)
    for name in names:
        made = [OPTIMIZERS[name](list(side.parameters())) for side in (module, plain)]
        for side, optimizer in zip((module, plain), made, strict=True):
            for _ in range(2):
                example.loss(side).backward()
                steps_of(optimizer)()
                side.zero_grad()
        # Muon works in bfloat16.
        assert_same_state(module, plain, 2e-3 if name == "Muon" else None)
        if name != "Muon":
            assert_same_optimizer_state(*made)


def test_every_stock_optimizer_steps_in_parts():
    check_optimizers(fit, OPTIMIZERS)


@on_ranks(2)
def test_every_stock_optimizer_steps_in_parts_on_ranks():
    check_optimizers(parallelize, OPTIMIZERS)


def check_an_unsteppable_optimizer(wrap):
    example, plain = wide(layers=2)
    custom = functools.partial(Rowwise, lr=0.1)
    assert "Rowwise can't be stepped in parts" in str(refusal(wrap, example, optimizer=custom))
    module = tightest(wrap, example)
    example.loss(module).backward()
    with pytest.raises(ValueError, match="LBFGS can't be stepped in parts"):
        optim.LBFGS(module.parameters()).step(lambda: example.loss(module))
    assert_same_state(module, plain)


def test_an_optimizer_that_cannot_step_in_parts_is_named():
    check_an_unsteppable_optimizer(fit)


@on_ranks(2)
def test_an_optimizer_that_cannot_step_in_parts_is_named_on_ranks():
    check_an_unsteppable_optimizer(parallelize)


def test_a_file_opens_without_the_library_and_resumes_within_the_budget():
    example, plain = wide()
    fresh, module = with_model_copy(example), tightest(fit, example)
    optimizers = [optim.AdamW(side.parameters()) for side in (module, plain)]
    for side, optimizer in zip((module, plain), optimizers, strict=True):
        train(side, example, optimizer, 2)
    with Rise() as rise:
        torch.save([module.state_dict(), optimizers[0].state_dict()], file := io.BytesIO())
    assert rise.peak_bytes < module.plan.budget and b"ckptsolve" not in file.getvalue()
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    resumed = tightest(fit, fresh)
    with Rise() as rise:
        resumed.load_state_dict(weights)
        (optimizer := optim.AdamW(resumed.parameters())).load_state_dict(state)
    assert rise.peak_bytes < module.plan.budget
    assert_close(train(resumed, example, optimizer, 2), train(plain, example, optimizers[1], 2))
    assert_same_state(resumed, plain)


@on_ranks(2)
def test_a_distributed_checkpoint_resumes_within_the_budget(tmp_path):
    example, plain = wide()
    fresh, module = with_model_copy(example), tightest(parallelize, example)
    optimizers = [optim.AdamW(side.parameters()) for side in (module, plain)]
    for side, optimizer in zip((module, plain), optimizers, strict=True):
        train(side, example, optimizer, 2)
    resumed = tightest(parallelize, fresh, 1.5, strategy="tensor")
    optimizer = optim.AdamW(resumed.parameters())
    with Rise() as rise:
        dcp.save(dict(enumerate(get_state_dict(module, optimizers[0]))), checkpoint_id=tmp_path)
        state = dict(enumerate(get_state_dict(resumed, optimizer)))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(resumed, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    assert rise.peak_bytes < resumed.plan.budget
    assert_close(train(resumed, example, optimizer, 2), train(plain, example, optimizers[1], 2))
    assert_same_state(resumed, plain)


@on_ranks(2)
def test_weights_go_from_safetensors_to_their_places_and_back(tmp_path):
    from safetensors.torch import load_file

    example, plain = pair("llama", layers=4, width=64, hidden=512)
    plain.save_pretrained(saved := tmp_path / "base")
    dist.barrier()
    with torch.device("meta"):
        example.model = type(plain)(plain.config).double()
    options = {"init": saved, "output": only_loss, "solver": "rotor", "micro_batches": 1}
    budget = refusal(parallelize, example, **options).minimum_bytes
    with Rise() as rise:
        module = parallelize(*example, budget=budget, **options)
    assert rise.peak_bytes <= budget
    assert rise.peak_bytes < sum(p.nbytes for p in plain.parameters()) / 4
    assert_same_step(module, plain, example)
    module.save_pretrained(tmp_path / "out")
    for name, value in load_file(tmp_path / "out" / "model.safetensors").items():
        assert torch.equal(value, plain.get_parameter(name))


@on_ranks(2)
def test_an_init_function_and_code_outside_the_plan_see_the_weights():
    def init(module):
        if isinstance(module, nn.Sequential) and isinstance(module[0], nn.Linear):
            module[0].weight.mul_(2)
        elif isinstance(module, nn.Linear):
            module.reset_parameters()

    example, plain = wide(layers=2)
    example.model.to("meta")
    torch.manual_seed(1)
    module = tightest(parallelize, example, init=init)
    torch.manual_seed(1)
    with torch.no_grad():
        plain.apply(init)
    assert_same_state(module, plain)
    for side in (module, plain):
        with shardruntime.gathered(side), torch.no_grad():
            side.blocks[0][0].weight[3] = 0.5
        side.blocks[1][0].weight.data = side.blocks[1][0].weight.data * 0.5
        side.blocks[0](example.args[0]).sum().backward()
    assert_same_gradients(module, plain)
    assert_same_step(module, plain, example)
    assert isinstance(module.blocks[1][0].weight.detach().to_local(), OffloadedTensor)


def check_later_calls(wrap):
    example, plain = wide(rows=64)
    small = sliced(example, slice(0, 2))
    least = refusal(wrap, example, micro_batches=1, solver="rotor").minimum_bytes
    module = wrap(*small, budget=3 * least, micro_batches=1, solver="rotor")
    optimizers = [optim.AdamW(side.parameters()) for side in (module, plain)]
    for batch in (small, example, small):
        assert_close(
            *(train(x, batch, o) for x, o in zip((module, plain), optimizers, strict=True))
        )
        with torch.inference_mode():
            assert_close(batch.loss(module.eval()), batch.loss(plain))
        module.train()
    assert_same_state(module, plain)


def test_larger_batches_and_evaluation_get_their_own_plans():
    check_later_calls(fit)


@on_ranks(2)
def test_larger_batches_and_evaluation_get_their_own_plans_on_ranks():
    check_later_calls(parallelize)


class Moody(nn.Linear):
    """A leaf that can fail each way."""

    fails = None

    def forward(self, x):
        y = super().forward(x)
        if Moody.fails == "forward":
            raise KeyError("moody")
        if Moody.fails == "backward" and y.requires_grad:
            y.register_hook(lambda _: {}["moody"])
        return y


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_an_exception_in_a_step_leaves_weights_and_state_whole(when, monkeypatch):
    example, _ = wide()
    example.model.blocks[1][0] = Moody(128, 384).double()
    plain = copy.deepcopy(example.model)
    module = tightest(fit, example, leaves=[Moody])
    optimizers = [optim.AdamW(side.parameters()) for side in (module, plain)]
    for side, optimizer in zip((module, plain), optimizers, strict=True):
        train(side, example, optimizer)
        with monkeypatch.context() as patch, pytest.raises(KeyError, match="moody"):
            patch.setattr(Moody, "fails", when)
            train(side, example, optimizer)
        side.zero_grad()
        train(side, example, optimizer)
    assert_same_state(module, plain)
    assert_same_optimizer_state(*optimizers)


def test_a_weight_that_changes_before_its_recomputation_is_caught():
    example = wide()[0]
    loss = example.loss(module := tightest(fit, example))
    module.blocks[0][0].weight.data.mul_(0.5)
    with pytest.raises(RuntimeError, match=r"blocks.0.0.weight has been modified"):
        loss.backward()


def test_an_exception_in_an_update_says_that_it_was_partial(monkeypatch):
    example = wide()[0]
    module = tightest(fit, example)
    train(module, example, optimizer := optim.AdamW(module.parameters()))
    example.loss(module).backward()
    calls, sqrt = iter(range(5)), torch.Tensor.sqrt
    monkeypatch.setattr(torch.Tensor, "sqrt", lambda x: [sqrt(x), 1 / (4 - next(calls))][0])
    with pytest.raises(RuntimeError, match=r"update was partial.*ZeroDivisionError"):
        optimizer.step()


@pytest.mark.parametrize("options", [{}, {"micro_batches": 2}, {"solver": "pofo"}], ids=str)
def test_copies_are_ordered_and_run_beside_the_computation(options, monkeypatch):
    link = CudaLink(device := LateDevice(), slab_bytes=2**20)
    monkeypatch.setattr(opening, "_shared_link", lambda *_: link)
    example, plain = wide()
    module = tightest(fit, example, 2, accumulate=True, **options)
    assert_all_kinds_are_offloaded(module)
    assert_runs_the_usual_script(module, plain, example)
    module.zero_grad()
    device.overlaps = {"in": [], "out": []}
    with device:
        example.loss(module).backward()
    assert not device.races
    assert all(any(counts) for counts in device.overlaps.values()), device.overlaps


def test_the_late_device_notices_a_missing_wait(monkeypatch):
    link = CudaLink(device := LateDevice(), slab_bytes=2**20)
    monkeypatch.setattr(opening, "_shared_link", lambda *_: link)
    example = wide()[0]
    module = tightest(fit, example)
    device.stream.wait_event = lambda _: None
    assert example.loss(module).isnan()


def test_steps_take_no_more_scratch_space(tmp_path):
    example = wide(width=256)[0]
    module = tightest(fit, example, accumulate=True, scratch_dir=tmp_path)
    link = open_link("cpu", tmp_path)
    usual_script(module, example, steps=6)
    assert link.reserved_bytes <= module.plan.host_bytes
    del module, example
    gc.collect()
    assert link.extents.used_bytes == 0


@pytest.mark.parametrize(
    "wrap", [fit, functools.partial(shardruntime.plan, mesh=2, cluster="h100")]
)
def test_an_unknown_setting_is_refused(wrap):
    with pytest.raises(ValueError, match="offload must be one of 'activations', 'all', 'none'"):
        wrap(*wide()[0], budget="1GiB", offload=True)


def test_a_weight_with_gaps_stays_and_gets_its_gradient():
    example, plain = wide()
    for layer in (block[0] for model in (example.model, plain) for block in model.blocks):
        layer.weight = nn.Parameter(layer.weight.detach().repeat_interleave(2, 1)[:, ::2])
    module = tightest(fit, example, accumulate=True)
    assert "blocks.1.0.weight" in {*module.plan.offloaded["gradients"]} - {
        *module.plan.offloaded["weights"]
    }
    assert_runs_the_usual_script(module, plain, example)


def test_gradients_that_the_script_has_set_stay_its_own():
    example, plain = wide()
    module, held = tightest(fit, example, accumulate=True), []
    for side in (module, plain):
        *viewing, last = (p for p in side.parameters() if p.ndim > 1)
        flat = torch.zeros(len(viewing), last.numel(), dtype=torch.float64)
        for p, row in zip(viewing, flat, strict=True):
            p.grad = row.view(p.shape)
        last.grad = own = torch.ones(last.shape, dtype=torch.float64)
        example.loss(side).backward()
        held.append((flat, own))
    for got, want in zip(*held, strict=True):
        assert_close(got, want)
    weight = module.blocks[1][0].weight
    weight.grad = (kept := torch.zeros(weight.shape, dtype=torch.float64)).data
    with pytest.warns(UserWarning, match="shared its memory"):
        example.loss(module).backward()
        example.loss(module).backward()
    assert not kept.any()


@pytest.mark.parametrize("view", [torch.conj, torch.t, lambda x: x.conj().imag, lambda x: x[1::2]])
def test_a_write_through_a_view_reaches_the_tensor(view):
    plain = torch.randn(4, 6, dtype=torch.complex128)
    away = moved_out(open_link("cpu"), plain.clone())
    for tensor in (away, plain):
        view(tensor).mul_(2).add_(view(plain * 0 + 1j))
        view(tensor)[0] = view(tensor)[1]
    assert torch.equal(away, plain) and torch.equal(view(away).clone(), view(plain))


def test_a_scan_of_all_storages_finds_none_that_raises():
    away = moved_out(open_link("cpu"), torch.ones(4))
    storages = [x for x in gc.get_objects() if type(x) is torch.UntypedStorage]
    assert away.block.nbytes == 16
    assert all(x.data_ptr() >= 0 for x in storages if x.device.type == "cpu")


def check_saving_in_the_background(wrap, path, **options):
    example, plain = wide()
    module = tightest(wrap, example)
    saving = dcp.async_save(module.state_dict(), checkpoint_id=path, **options)
    want, state = copy.deepcopy(plain.state_dict()), plain.requires_grad_(False).state_dict()
    with torch.no_grad():
        for tensor in (*module.parameters(), *state.values()):
            tensor.zero_()
    saving.result()
    dcp.load(state, checkpoint_id=path, **options)
    assert all(torch.equal(state[name], want[name]) for name in want)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_is_saved_in_the_background(tmp_path):
    check_saving_in_the_background(fit, tmp_path, no_dist=True)


@on_ranks(2)
def test_a_checkpoint_is_saved_in_the_background_on_ranks(tmp_path):
    check_saving_in_the_background(parallelize, tmp_path)


@on_ranks(2)
def test_evaluation_fits_where_training_does_and_a_later_refusal_is_a_budget_error():
    example, plain = wide()
    module = tightest(parallelize, example, 1.05, strategy="tensor", micro_batches=2)
    with torch.no_grad():
        assert_close(example.loss(module.eval()), example.loss(plain))
    with pytest.raises(fxmeta.BudgetError):
        module.train()(*(x.repeat(512, 1) for x in example.args))
