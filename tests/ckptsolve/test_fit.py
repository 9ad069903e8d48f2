"""`fit` against plain PyTorch, and against real allocations."""

import copy
import dataclasses
import functools
import itertools
import random
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import config as inductor_config

import ckptsolve
import fxmeta
from ckptsolve.offloading import opening
from ckptsolve.offloading.file_link import FileLink
from ckptsolve.running.randomness import Draws
from ckptsolve.staging.restoring import restore
from fxmeta.graph import op_name
from support.models import BUILDERS, Example, only_loss
from support.parity import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    count_plans,
    pair,
    sliced,
    train,
)
from support.stashing import STASHING, StashingLayer, stashing


def least_budget(example, **options):
    with pytest.raises(fxmeta.BudgetError) as refusal:
        ckptsolve.fit(*example, budget=1, **options)
    return refusal.value.minimum_bytes


def tight(example, **options):
    """The model at the smallest budget there is for the whole batch, so that it recomputes."""
    options = {"measure": False, "solver": "rotor", "micro_batches": 1} | options
    return ckptsolve.fit(*example, budget=least_budget(example, **options), **options)


def use_link(monkeypatch, link):
    monkeypatch.setattr(opening, "_shared_link", lambda *_: link)


def assert_same_seeded_step(module, plain, example):
    states = []
    for side in (module, plain):
        torch.manual_seed(2)
        example.loss(side).backward()
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
    assert_same_gradients(module, plain)
    assert_same_state(module, plain)
    module.zero_grad()
    plain.zero_grad()


@pytest.mark.parametrize(
    ("name", "solver"),
    [
        *((name, "rotor") for name in ("gpt2", "t5", "resnet", "unet")),
        ("llama", "chen"),
        ("bert", "pofo"),
        ("unet", "pofo"),
    ],
)
def test_the_least_budget_gives_the_same_numbers(name, solver):
    """With dropout's masks, and with batch norm's statistics updated once."""
    example, plain = pair(
        name, rows=16, **{"dropout": 0.2} if name in ("gpt2", "t5", "bert") else {}
    )
    module = tight(example, solver=solver)
    assert not module.plan.keeps_everything
    assert_same_seeded_step(module, plain, example)
    assert_same_seeded_step(module, plain, sliced(example, slice(3), 9))
    assert count_plans(module) == 1


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("gpt2", {"layers": 4, "length": 64, "dropout": 0.1}, {}),
        ("llama", {"length": 64, "vocab": 2048}, {"accumulate": True}),
        ("t5", {"length": 64}, {"solver": "chen"}),
        ("resnet", {"rows": 16}, {"precision": "bf16"}),
        ("unet", {"side": 32, "depth": 3}, {}),
    ],
)
def test_the_budget_is_the_real_peak(name, sizes, options):
    others = fxmeta.measure_peak(lambda: None)
    example, options = BUILDERS[name](**sizes), {"solver": "rotor", "output": only_loss} | options
    budget = int(1.15 * least_budget(example, **options))
    module = ckptsolve.fit(*example, budget=budget, **options)
    optimizer = torch.optim.AdamW(module.parameters())

    def step():
        for _ in range(options.get("accumulate", 0)):
            example.loss(module).backward()
        train(module, example, optimizer)

    peak = fxmeta.measure_peak(step) - others
    assert 0.95 * module.plan.peak_bytes <= peak <= budget


def real_peak(module, example):
    optimizer = torch.optim.AdamW(module.parameters())
    return fxmeta.measure_peak(lambda: train(module, example, optimizer))


def test_the_least_budget_holds_to_the_byte():
    """The loss's own gradient counts, and so do the Python numbers that autograd keeps."""
    others = fxmeta.measure_peak(lambda: None)
    example, options = BUILDERS["gpt2"](), {"solver": "rotor", "output": only_loss}
    budget = least_budget(example, **options)
    assert real_peak(ckptsolve.fit(*example, budget=budget, **options), example) - others <= budget


def test_tensors_that_hooks_keep_count():
    others = fxmeta.measure_peak(lambda: None)
    example, options = BUILDERS["gpt2"](layers=4, length=64), {"solver": "rotor", "measure": False}
    without, found = least_budget(example, **options), {}
    for block in example.model.transformer.h:
        block.mlp.c_fc.register_forward_hook(lambda module, _, out: found.update({module: out}))
    budget = least_budget(example, **options)
    peak = real_peak(ckptsolve.fit(*example, budget=budget, **options), example) - others
    assert without < peak <= budget


@pytest.mark.filterwarnings("ignore:the scratch folder")
@pytest.mark.parametrize("solver", ["rotor", "pofo"])
@pytest.mark.parametrize(
    ("name", "leaves"), [*((name, ()) for name in STASHING), ("inputs", StashingLayer)]
)
def test_tensors_kept_on_ctx_count(monkeypatch, tmp_path, name, leaves, solver):
    link = FileLink(tmp_path)
    link.bandwidth = 1e13
    use_link(monkeypatch, link)
    others = fxmeta.measure_peak(lambda: None)
    example, options = stashing(name), {"solver": solver, "leaves": leaves}
    budget = int(1.3 * least_budget(example, **options))
    module = ckptsolve.fit(*example, budget=budget, **options)
    assert not module.plan.keeps_everything
    assert 0.9 * module.plan.peak_bytes <= real_peak(module, example) - others <= budget
    assert_same_step(module, copy.deepcopy(example.model), example)


@pytest.mark.filterwarnings("error:.*held through backward")
def test_an_outputs_gradient_that_the_caller_holds_gives_a_warning():
    layers = (layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.Tanh()))
    example = Example(nn.Sequential(*layers), (torch.randn(1024, 64),))
    module, gradient = tight(example), torch.randn(1024, 64)
    with pytest.warns(UserWarning, match="256.* of the outputs' gradients were held"):
        module(*example.args).backward(gradient)
    for loss in (torch.sum, torch.mean, lambda y: (y * gradient).sum()):
        module.zero_grad()
        loss(module(*example.args)).backward()
    module.zero_grad()
    ckptsolve.fit(*example, budget="1GiB", measure=False)(*example.args).backward(gradient)


@pytest.mark.parametrize("solver", ["rotor", "auto", "chen"])
def test_the_least_budget_holds_whatever_times_are_measured(solver):
    graph, noise = fxmeta.annotate(fxmeta.capture(*stashing("slope"))), random.Random(0)
    options, minimums = {"solver": solver, "measure": True, "bandwidth": 1e9}, set()
    for _ in range(8):
        for node in graph.graph.nodes:
            seconds = noise.uniform(1e-4, 1e-2)
            node.meta["cost"] = dataclasses.replace(node.meta["cost"], forward_seconds=seconds)
        stages = ckptsolve.linearize(graph)
        with pytest.raises(fxmeta.BudgetError) as refusal:
            ckptsolve.solve(stages, budget=1, **options)
        minimums.add(least := refusal.value.minimum_bytes)
        assert ckptsolve.solve(stages, budget=least, **options).peak_bytes <= least
    assert len(minimums) == 1


def test_more_memory_is_never_slower():
    stages = ckptsolve.linearize(fxmeta.annotate(fxmeta.capture(*BUILDERS["gpt2"](length=64))))
    most = ckptsolve.solve(stages, budget=2**40).peak_bytes
    plans = [ckptsolve.solve(stages, budget=int(most * share / 20)) for share in range(12, 21)]
    assert all(a.seconds >= b.seconds for a, b in itertools.pairwise(plans))
    assert plans[0].seconds > plans[-1].seconds


@pytest.mark.parametrize(
    ("name", "at_least"), [("gpt2", 8), ("llama", 8), ("t5", 14), ("unet", 4), ("resnet", 4)]
)
def test_skips_masks_and_tied_weights_do_not_glue_stages_together(name, at_least):
    graph = fxmeta.annotate(
        fxmeta.capture(*BUILDERS[name](**{"layers": 4} if name in ("gpt2", "llama", "t5") else {}))
    )
    assert len(ckptsolve.linearize(graph)) >= at_least


def test_recomputation_keeps_autocasts_dtypes():
    example = BUILDERS["llama"](length=64)
    plain = copy.deepcopy(example.model)
    with torch.autocast("cpu", torch.bfloat16):
        module = tight(example)
        losses = [example.loss(side) for side in (module, plain)]
    torch.autograd.backward(losses)
    assert torch.equal(*losses)
    assert_same_gradients(module, plain)


def test_two_forwards_accumulation_input_gradients_and_frozen_layers():
    example, plain = pair("mlp", layers=6, rows=256)
    x = example.args[0].requires_grad_()
    for model in (example.model, plain):
        model.blocks[2].requires_grad_(False)
    module, gradients = tight(example, accumulate=True), []
    for side in (module, plain):
        x.grad = None
        (example.loss(side) + 2 * side(x * 2, example.args[1])).backward()
        example.loss(side).backward()
        gradients.append(x.grad)
    assert_close(*gradients)
    assert_same_gradients(module, plain)


def test_modes_and_later_changes_to_the_model_are_followed():
    example, plain = pair("resnet", rows=16)
    module = ckptsolve.fit(*example, budget=2 * least_budget(example, measure=False), measure=False)
    with torch.no_grad():
        assert_close(example.loss(module.eval()), example.loss(plain.eval()))
    for side in (module, plain):
        side.train().resnet.embedder.requires_grad_(False)
    assert_same_step(module, plain, example)
    state = {name: value + 1 for name, value in plain.state_dict().items()}
    for side in (module, plain):
        side.load_state_dict(copy.deepcopy(state), assign=True)
    assert_same_step(module, plain, example)
    assert_same_step(module, plain, sliced(example, slice(1)))
    assert module.config is example.model.config


def test_lora_with_clipping_and_a_fused_optimizer():
    import peft

    example, _ = pair("llama", length=64)
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    example.model = peft.get_peft_model(example.model, config).double()
    plain = copy.deepcopy(example.model)
    optimizers = [
        torch.optim.AdamW(m.parameters(), 0.01, fused=True) for m in (example.model, plain)
    ]
    module = tight(example)
    for side, optimizer in zip((module, plain), optimizers, strict=True):
        example.loss(side).backward()
        nn.utils.clip_grad_norm_(side.parameters(), 0.01)
        optimizer.step()
    assert_same_state(module, plain)


def test_an_exception_leaves_the_module_usable():
    example, plain = pair("gpt2")
    module = tight(example)
    with pytest.raises(IndexError):
        module(**example.kwargs | {"labels": example.kwargs["labels"].abs() + 1000})
    loss = example.loss(module)
    loss.backward()
    with pytest.raises(RuntimeError, match="only once"):
        loss.backward()
    module.zero_grad()
    assert_same_step(module, plain, example)


def test_a_write_between_forward_and_backward_is_caught():
    example, _ = pair("mlp", rows=256)
    loss = example.loss(tight(example))
    example.args[0].add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


class SlowLink(FileLink):
    def _move(self, *args, **kwargs):
        time.sleep(0.003)
        super()._move(*args, **kwargs)


@pytest.mark.filterwarnings("ignore:the scratch folder")
def test_offloading_over_a_slow_link_keeps_strides_and_numbers(monkeypatch, tmp_path):
    link = SlowLink(tmp_path)
    link.bandwidth = 1e13  # The plan then counts on copies that take far longer.
    use_link(monkeypatch, link)
    example, plain = pair("llama", length=48)
    budget = int(0.7 * fxmeta.profile(*example).peak_bytes)
    module = ckptsolve.fit(*example, budget=budget, solver="pofo", measure=False)
    assert module.plan.offloaded_bytes > 0
    assert_same_step(module, plain, example)
    reserved = link.reserved_bytes
    assert_same_step(module, plain, example)
    assert 0 < link.reserved_bytes == reserved


class Head(nn.Module):
    def __init__(self, shifted, **options):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 300)
        self.shifted, self.loss = shifted, nn.CrossEntropyLoss(**options)

    def forward(self, x, labels):
        logits = self.head(self.body(x))
        if self.shifted:
            logits, labels = (logits / 3).tanh()[:, :-1].contiguous() * 3, labels[:, 1:]
        return self.loss(logits.view(-1, 300), labels.flatten())


@pytest.mark.parametrize(
    ("shifted", "options"),
    [
        (True, {}),
        (False, {"reduction": "sum"}),
        (False, {"label_smoothing": 0.1, "weight": torch.rand(300)}),
    ],
)
def test_a_large_vocabularys_loss_runs_in_chunks(shifted, options):
    labels = torch.randint(300, (6, 50)).index_fill(1, torch.arange(40, 50), -100)
    example = Example(Head(shifted, **options).double(), (torch.randn(6, 50, 8).double(), labels))
    plain = copy.deepcopy(example.model)
    module = tight(example)
    assert module.plan.peak_bytes < 6 * 50 * 300 * 8
    assert_same_step(module, plain, example)
    assert_same_step(module, plain, Example(plain, (example.args[0][:5, :7], labels[:5, :7])))
    if not options:
        module(example.args[0], torch.full_like(labels, -100)).backward()
        assert not module.head.weight.grad.any()


def test_a_saved_schedule_runs_without_solving():
    example, plain = pair("mlp", layers=6, rows=256)
    data = tight(example).plan.to_dict()
    graph = fxmeta.annotate(fxmeta.capture(*example))
    assert_same_step(ckptsolve.assemble(example.model, restore(graph, data)), plain, example)


def test_a_module_that_was_pickled_with_the_first_release_loads(tmp_path):
    """The file is `torch.save(fit(Sequential(Linear(4, 4), Tanh()), ...))` by commit 9f75222."""
    x = torch.randn(5, 4)
    module = torch.load(Path(__file__).with_name("files") / "fitted.pt", weights_only=False)
    for _ in range(2):
        assert torch.equal(module(x), module.module(x))
        assert module.plan.budget == 2**20
        torch.save(module, tmp_path / "again.pt")
        module = torch.load(tmp_path / "again.pt", weights_only=False)


class Gated(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return x + F.silu(y) * y.square().mean(-1, keepdim=True).add(1).rsqrt()


# Trying out each vector instruction set takes longer than compiling the kernels.
@inductor_config.patch({"cpp.vec_isa_ok": False})
def test_compiled_stages_keep_the_numbers_and_the_budget():
    others = fxmeta.measure_peak(lambda: None)
    example = BUILDERS["mlp"](rows=1024)
    example.model.blocks = nn.Sequential(*(Gated(32, 32) for _ in range(8)))
    budget = int(0.4 * fxmeta.profile(*example).peak_bytes)
    module = ckptsolve.fit(*example, budget=budget, compile=True, solver="rotor")
    assert "compiled(" in str(module.plan.stages.graph) and not module.plan.keeps_everything
    assert real_peak(module, example) - others <= budget
    assert_same_step(module, copy.deepcopy(example.model), example)


def test_a_fused_norm_is_compiled_with_its_neighbours():
    graph = fxmeta.capture(*BUILDERS["llama"](layers=1))
    graph = fxmeta.annotate(fxmeta.fuse_activations(graph, norms=True))
    names = [op_name(node.target) for node in ckptsolve.compile_stages(graph).graph.nodes]
    assert names.count("rms_norm") <= 1  # The first has no neighbour.


class TwoHeads(nn.Linear):
    def forward(self, x):
        return (x * self.weight[0]).sin().exp(), (x * self.bias).cos().tanh()


def test_compiled_code_gives_no_gradient_behind_an_ignored_output(monkeypatch):
    # Autograd sees the same single node whichever backend makes its kernels.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    model, x = TwoHeads(4, 4), torch.randn(8, 4)
    plain, module = copy.deepcopy(model), ckptsolve.fit(model, (x,), budget=None, compile=True)
    assert "compiled(" in str(module.plan.stages.graph)
    for side in (module, plain):
        side(x)[0].sum().backward()
    assert_same_gradients(module, plain)


class CudnnGenerator:
    """As in PyTorch's source: cuDNN seeds a state of its own after each `set_state`."""

    def __init__(self):
        self.offset, self.own = 0, None

    def get_state(self):
        return self.offset

    def set_state(self, offset):
        self.offset, self.own = offset, None

    def recurrent_dropout(self):
        if self.own is None:
            self.own, self.offset = random.Random(self.offset), self.offset + 1
        return self.own.random()


def test_a_recurrent_layer_on_a_gpu_repeats_its_dropout():
    draws, generator = Draws(torch.device("cpu")), CudnnGenerator()
    draws._defaults, graph = [generator], torch.fx.Graph()
    nodes, masks = [graph.call_function(abs) for _ in range(3)], []
    for node in nodes * 2:
        with draws(node):
            masks.append(generator.recurrent_dropout())
    assert masks[:3] == masks[3:] and len(set(masks)) == 3


def test_batch_dims_is_checked_and_changes_no_number():
    model, x = nn.GRU(4, 4), torch.randn(5, 3, 4)
    with pytest.raises(ValueError, match="batch_dims has 2 entries"):
        ckptsolve.fit(model, (x,), budget=None, batch_dims=(1, 0))
    module = ckptsolve.fit(model, (x,), budget=None, batch_dims=1, measure=False)
    assert_close(module(x)[0], model(x)[0])


def test_bad_input_is_refused():
    model, args = nn.Linear(4, 4), (torch.randn(2, 4),)
    with pytest.raises(ValueError, match="solver must be"):
        ckptsolve.fit(model, args, budget=None, solver="best")
    with pytest.raises(TypeError, match="optimizer= takes a class"):
        ckptsolve.fit(model, args, budget=None, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="meta"):
        ckptsolve.fit(model.to("meta"), args, budget=None)


class Decomposed(nn.Module):
    """As in DoRA, a large product of trained weights is only used detached."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(256, 4), nn.Linear(4, 256)

    def forward(self, x):
        y = self.up(self.down(x))
        scale = self.up(self.down(torch.eye(256))).T.detach().norm(dim=1)
        return (y / scale).square().mean()


def test_a_branch_that_is_only_used_detached_saves_nothing():
    others = fxmeta.measure_peak(lambda: None)
    example = Example(Decomposed(), (torch.randn(2, 256),))
    module = tight(example, measure=True)
    optimizer = torch.optim.AdamW(module.parameters())
    peak = fxmeta.measure_peak(lambda: train(module, example, optimizer)) - others
    assert peak <= module.plan.budget
    assert_same_step(module, copy.deepcopy(example.model), example)
