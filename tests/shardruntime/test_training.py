"""What a training script does with its model."""

import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxmeta
import shardsolve
from shardsolve.spmd import registry
from support.models import BUILDERS, Example
from support.parity import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    pair,
    sliced,
    train,
    whole,
)
from support.ranks import on_ranks, parallel
from support.stashing import STASHING, stashing


def least_budget(example, **options):
    with pytest.raises(fxmeta.BudgetError) as refusal:
        parallel(example, **options, budget=1)
    return refusal.value.minimum_bytes


@on_ranks(2)
def test_eval_and_no_grad():
    example, plain = pair("resnet", depths=(1,))
    module = parallel(example)
    for mode, grad in ((True, True), (False, False), (True, False), (False, True), (True, True)):
        with torch.set_grad_enabled(grad):
            losses = [example.loss(side.train(mode)) for side in (module, plain)]
        assert_close(*losses)
        assert losses[0].requires_grad == grad and module.training == mode
        assert_same_state(module, plain)


@on_ranks(2)
def test_two_forwards_before_one_backward():
    example, plain = pair("llama", layers=1)
    module = parallel(example)
    for side in (module, plain):
        (example.loss(side) + 2 * sliced(example, slice(2), 7).loss(side)).backward()
    assert_same_gradients(module, plain)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@on_ranks(2)
def test_optimizers_with_groups_clipping_and_a_scheduler(options):
    example, plain = pair("gpt2", layers=1)
    module = parallel(
        example, strategy="tensor", optimizer=functools.partial(torch.optim.AdamW, **options)
    )
    norms = []
    for side in (module, plain):
        groups = [
            {
                "params": [p for p in side.parameters() if (p.ndim > 1) == decays],
                "weight_decay": 0.1 * decays,
            }
            for decays in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, 0.01, eps=1e-4, **options)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(3):
            example.loss(side).backward()
            norms.append(whole(nn.utils.clip_grad_norm_(side.parameters(), 0.1)))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert_close(torch.stack(norms[:3]), torch.stack(norms[3:]))
    assert_same_state(module, plain)


@on_ranks(2)
def test_lora():
    import peft

    example, _ = pair("llama", layers=1)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    example.model = peft.get_peft_model(example.model, config).double()
    plain = copy.deepcopy(example.model)
    module = parallel(example)
    assert_same_step(module, plain, example)
    assert module.config.vocab_size == 96


class Odd(nn.Module):
    """Tied, reused, frozen and unused parameters, and an output that the caller may ignore."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused, self.side = (
            nn.Linear(6, 6) for _ in range(5)
        )
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        hidden = self.frozen(self.first(self.first(x).tanh()))
        return self.tied(hidden) * self.scale, self.side(hidden)


@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor"])
@on_ranks(2)
def test_odd_parameters_and_inputs_that_need_gradients(strategy):
    plain, x = Odd().double(), torch.randn(5, 6, dtype=torch.float64, requires_grad=True)
    module = parallel(Example(copy.deepcopy(plain), (x,)), strategy=strategy)
    gradients = []
    for side in (module, plain):
        x.grad = None
        side(x)[0].square().sum().backward()
        gradients.append(x.grad)
    assert_close(*gradients)
    assert_same_gradients(module, plain)
    assert module.tied.weight is module.first.weight and module.side.weight.grad is None


class Buffered(nn.Linear):
    def __init__(self):
        super().__init__(6, 6, bias=False)
        self.register_buffer("shift", torch.rand(6))

    def forward(self, x):
        return super().forward(x) + self.shift


@pytest.mark.parametrize("strategy", ["data", "tensor"])
@on_ranks(2)
def test_a_leaf_with_a_rule_and_a_buffer(strategy):
    example = Example(nn.Sequential(Buffered(), nn.Tanh()).double(), (torch.randn(5, 6).double(),))
    plain = copy.deepcopy(example.model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_rules", registry.registered())
        shardsolve.register_rule(Buffered)(lambda op: op.factors("n _, n, b _ -> b n"))
        module = parallel(example, strategy=strategy, leaves=[Buffered])
    assert module.plan.decisions["sharding"]["strategies"]["0:Buffered:1"] != ["R"]
    for side in (module, plain):
        (side(*example.args).sum() + side(example.args[0][:1]).sum()).backward()
    assert_same_gradients(module, plain)
    assert_same_state(module, plain)


@on_ranks(2)
def test_what_the_manual_says_of_penalties_and_norms():
    example, plain = pair("mlp")
    module = parallel(example)
    penalties = [sum(p.square().sum() for p in side.parameters()) for side in (module, plain)]
    (example.loss(module) + penalties[0].full_tensor()).backward()
    (example.loss(plain) + penalties[1]).backward()
    assert_same_gradients(module, plain)
    assert_close(*(next(side.parameters()).grad.norm() for side in (module, plain)))


class Normalized(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden.norm(dim=-1, keepdim=True).expand_as(hidden).sin().sum()


@on_ranks(2)
def test_a_shape_taken_from_a_sharded_tensor_is_its_whole_shape():
    example = Example(Normalized(8, 32).double(), (torch.randn(8, 8).double(),))
    plain = copy.deepcopy(example.model)
    assert_same_step(parallel(example, strategy="tensor"), plain, example)


@on_ranks(2)
def test_an_optimizer_built_earlier_raises():
    example, _ = pair("mlp")
    optimizer = torch.optim.SGD(example.model.parameters())
    example.loss(parallel(example)).backward()
    with pytest.raises(RuntimeError, match="Build the optimizer after parallelize"):
        optimizer.step()


@on_ranks(2)
def test_gradient_hooks_carry_over():
    example, plain = pair("mlp")
    for model in (example.model, plain):
        model.blocks[0][0].weight.register_hook(lambda gradient: 3 * gradient)
    assert_same_step(parallel(example), plain, example)


@pytest.mark.parametrize("strategy", ["fsdp", "tensor"])
@on_ranks(2)
def test_autocast(strategy):
    example = BUILDERS["llama"](layers=1)
    plain = copy.deepcopy(example.model)
    module = parallel(example, strategy=strategy)
    for side in (module, plain):
        with torch.autocast("cpu", torch.bfloat16):
            output = side(**example.kwargs)
        assert output.logits.dtype == torch.bfloat16
        output.loss.backward()
    assert_same_gradients(module, plain, tolerance=0.03)


@pytest.mark.parametrize("name", ["llama", "resnet"])
@on_ranks(2)
def test_bf16_with_float32_master_weights(name):
    example = BUILDERS[name](**{"layers": 1} if name == "llama" else {"depths": (1,)})
    narrow = copy.deepcopy(example.model).bfloat16()
    for norm in narrow.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.float()
    module = parallel(example, precision="bf16")
    example.loss(module).backward()
    inputs = {k: t.bfloat16() if t.is_floating_point() else t for k, t in example.kwargs.items()}
    narrow(**inputs).loss.backward()
    sent = [
        n for n in module._dispatcher.variants[0].runner.graph.graph.nodes if "weight" in n.meta
    ]
    assert {n.meta["spec"].dtype for n in sent if len(n.meta["spec"].shape) > 1} == {torch.bfloat16}
    assert {t.dtype for p in module.parameters() for t in (p, p.grad)} == {torch.float32}
    got, want = (
        torch.cat([whole(p.grad).float().flatten() for p in m.parameters()])
        for m in (module, narrow)
    )
    assert_close(got, want, tolerance=0.03)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(6))

    def forward(self, x):
        for layer in self.layers:
            x = nn.functional.dropout(layer(x), 0.3)
        return x


@pytest.mark.parametrize("strategy", ["data", "tensor"])
@on_ranks(2)
def test_dropout(strategy):
    x = torch.ones(512, 16, dtype=torch.float64, requires_grad=True)
    example, options = Example(Dropping().double(), (x,)), {"strategy": strategy, "solver": "rotor"}
    module = parallel(example, **options, budget=least_budget(example, **options))
    assert module.plan.explanation["recomputed_seconds"] > 0
    torch.manual_seed(dist.get_rank())
    y = module(x)
    dropped, everywhere = y == 0, [None, None]
    dist.all_gather_object(everywhere, y.detach())
    assert torch.equal(*everywhere), "replicas draw the same"
    assert not torch.equal(dropped[:256], dropped[256:]) and not torch.equal(
        dropped[:, :8], dropped[:, 8:]
    )
    assert abs(dropped.double().mean() - 0.3) < 0.03
    # The result is linear in the input and in each weight, for the masks that forward used.
    y.sum().backward()
    for tensor in (x, *module.parameters()):
        assert_close((whole(tensor) * whole(tensor.grad)).sum(), y.sum())
    assert not torch.equal(module(x), y)
    torch.manual_seed(0)
    assert torch.equal(module(x), y)


class Failing(nn.Module):
    def forward(self, x):
        if x.isnan().any():
            raise OverflowError
        return x.tanh()


@on_ranks(2)
def test_an_exception_in_a_step_leaves_the_module_usable():
    example, plain = pair("mlp")
    example.model.blocks[1][1], plain.blocks[1][1] = Failing(), Failing()
    module = parallel(example, leaves=[Failing])
    with pytest.raises(OverflowError):
        module(example.args[0] * torch.nan, *example.args[1:], **example.kwargs)
    torch.autograd.grad(example.loss(module), module.blocks[2][2].weight)
    assert_same_step(module, plain, example)


def check_real_peak(share, accumulate=False, **options):
    example = BUILDERS["gpt2"](layers=3, width=64, rows=8, length=128, vocab=512)
    options = dict(accumulate=accumulate, output=lambda out: out.loss, **options)
    budget = int(share * fxmeta.profile(*example).peak_bytes)
    others = fxmeta.measure_peak(lambda: None) - sum(p.nbytes for p in example.model.parameters())
    module = parallel(example, **options, budget=budget, measure=True, solver="rotor")
    optimizer = torch.optim.AdamW(module.parameters())

    def step():
        if accumulate:
            with module.no_sync():
                example.loss(module).backward()
        train(module, example, optimizer)

    peak = fxmeta.measure_peak(step) - others
    assert 0.9 * module.plan.peak_bytes < peak <= budget, (module.plan.peak_bytes, peak, budget)
    return module.plan


@pytest.mark.parametrize(
    ("strategy", "accumulate"), [("data", False), ("fsdp", True), ("auto", False)]
)
@on_ranks(2)
def test_the_budget_is_the_real_peak(strategy, accumulate):
    check_real_peak(0.3, accumulate, strategy=strategy)


@on_ranks(4)
def test_the_budget_is_the_real_peak_on_two_axes():
    plan = check_real_peak(0.22, strategy="tensor", mesh=(2, 2), cluster="cpu")
    # The budget binds. Measured times decide which of the three pays for it.
    recomputes = plan.explanation["recomputed_seconds"] > 0
    assert recomputes or plan.decisions["chunked_loss"] or plan.micro_batches > 1


@on_ranks(2)
def test_gradients_that_the_plan_has_no_room_for_give_a_warning():
    example, _ = pair("mlp")
    module = parallel(example, budget=least_budget(example))
    example.loss(module).backward()
    with pytest.warns(UserWarning, match="accumulate=True"):
        example.loss(module)


@pytest.mark.parametrize("batch", ["global", "local"])
@on_ranks(2)
def test_an_outputs_gradient_that_the_caller_holds_gives_a_warning(batch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    example = Example(model, (torch.randn(1024, 64),))
    module = parallel(example, batch=batch, budget=least_budget(example, batch=batch))
    with warnings.catch_warnings(action="error"):
        module(*example.args).square().mean().backward()
    module.zero_grad()
    with pytest.warns(UserWarning, match="held through backward"):
        module(*example.args).backward(torch.ones(1024, 64))


@pytest.mark.parametrize("name", ["slope", "inputs"])
@on_ranks(2)
def test_tensors_kept_on_ctx_count(name):
    others = fxmeta.measure_peak(lambda: None)
    example, options = stashing(name), {"measure": True, "solver": "rotor"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_rules", registry.registered())
        shardsolve.register_rule(STASHING[name])(lambda op: op.factors("b n, n -> b n"))
        budget = int(1.3 * least_budget(example, **options))
        module = parallel(example, **options, budget=budget)
    optimizer = torch.optim.AdamW(module.parameters())
    peak = fxmeta.measure_peak(lambda: train(module, example, optimizer)) - others
    assert 0.9 * module.plan.peak_bytes < peak <= budget, (module.plan.peak_bytes, peak, budget)
