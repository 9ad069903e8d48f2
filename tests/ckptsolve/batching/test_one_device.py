"""Micro-batches on one device, against plain PyTorch on the whole batch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ckptsolve
import fxmeta
from support.models import BUILDERS, Example, only_loss
from support.parity import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    count_plans,
    pair,
    sliced,
)
from support.row_models import FIXED_ROWS, MIXERS, ONE_NUMBER, ROWS, ROWS_MEET, entropy, row_example

ENDINGS = ONE_NUMBER | ROWS_MEET


def split(example, micro_batches=4, **options):
    defaults = {"budget": "1GiB", "measure": False, "solver": "rotor"}
    return ckptsolve.fit(*example, micro_batches=micro_batches, **defaults | options)


def seeded_step(module, example):
    torch.manual_seed(3)
    loss = example.loss(module)
    loss.backward()
    return loss


def flops(module, example):
    with FlopCounterMode(display=False) as counter:
        example.loss(module).backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", ENDINGS)
def test_the_numbers_are_the_whole_batchs(name):
    if name == "soft labels" and torch.__version__ < "2.13":
        pytest.skip("this torch's loss fixes the batch's size, so micro-batches are refused")
    example, plain = row_example(ENDINGS[name])
    module = split(example)
    assert module.plan.micro_batches == 4
    assert module.plan.ends.repeats_forward == (name in ROWS_MEET)
    for batch in (example, sliced(example, slice(7))):
        batch.args[0].requires_grad_(False)
        assert_close(seeded_step(module, batch), seeded_step(plain, batch), tolerance=1e-12)
        assert_same_gradients(module, plain, 1e-12)
        assert_same_state(module, plain, 1e-12)


@pytest.mark.parametrize("name", MIXERS)
def test_rows_that_meet_between_layers_are_never_split_there(name):
    """Half of the arithmetic comes after the op, or just over half with the op's own."""
    example, plain = row_example(ENDINGS["in pairs"], MIXERS[name])
    with pytest.raises(ValueError, match=r"micro_batches=4 can't .*row_models.py.* all rows"):
        split(example)
    example, plain = row_example(lambda m, h, y: entropy(MIXERS[name](m, h, y), y))
    assert_same_step(split(example), plain, example)


@pytest.mark.parametrize("count", [4, ROWS])
@pytest.mark.parametrize("name", FIXED_ROWS)
def test_a_model_that_fixes_its_number_of_rows(name, count):
    """A micro-batch of one row would broadcast where a larger one raises."""
    example, plain = row_example(lambda m, h, y: entropy(FIXED_ROWS[name](m, h, y), y))
    assert_same_step(split(example, count), plain, example)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "vit", "unet"])
def test_stock_models_take_no_more_arithmetic(name):
    example, plain = pair(name, rows=6)
    module = split(example, 3)
    assert_same_step(module, plain, example)
    assert_same_step(module, plain, sliced(example, slice(5), 9))
    assert count_plans(module) == 1
    assert flops(module, example) <= 1.01 * flops(plain, example)
    with torch.no_grad():
        assert_close(example.loss(module.eval()), example.loss(plain.eval()))


def test_a_loss_outside_the_model_with_inputs_that_need_gradients():
    example, plain = row_example(lambda m, h, y: h)
    x, labels = example.args
    module = split(Example(example.model, (x.requires_grad_(), labels)))
    found = []
    for side in (module, plain):
        (3 * ROWS_MEET["contrastive"](side, side(x, labels), labels)).backward()
        found.append(x.grad)
        x.grad = None
    assert_close(*found)
    assert_same_gradients(module, plain)


def test_a_backward_from_the_logits_where_the_loss_was_expected():
    example, plain = pair("gpt2")
    module = split(example, 2)
    for weight in (0.0, 2.0, 1.0):
        for side in (module, plain):
            output = side(**example.kwargs)
            (weight * output.loss + output.logits.square().mean()).backward()
        assert_same_gradients(module, plain)
    assert_same_step(module, plain, example)


def test_scaled_accumulated_and_repeated_backwards():
    example, plain = row_example(ENDINGS["two terms"])
    x = example.args[0].requires_grad_()
    module, found = split(example, accumulate=True), []
    for side in (module, plain):
        first, second = example.loss(side), example.loss(side)
        (1024 * first).backward(retain_graph=True)
        (second - 3 * first).backward()
        (slope,) = torch.autograd.grad(example.loss(side), x, create_graph=True)
        slope.square().sum().backward()
        found.append(x.grad)
        x.grad = None
    assert_close(*found)
    assert_same_gradients(module, plain)


def test_no_label_counts():
    example, plain = row_example(ENDINGS["ignored labels"])
    module = split(example)
    example.args[1].fill_(-100)
    assert seeded_step(module, example).isnan() and seeded_step(plain, example).isnan()
    assert_same_gradients(module, plain)


def test_float16_gradients_wait_for_the_scale():
    """Unscaled, they would all be zero."""
    example, plain = row_example(lambda m, h, y: 1e-6 * entropy(h, y))
    example = Example(example.model.float(), (example.args[0].float(), example.args[1]))
    with torch.autocast("cpu", torch.float16):
        module = split(example)
        losses = [example.loss(side) for side in (module, plain.float())]
    for loss in losses:
        (2.0**24 * loss).backward()
    assert plain.first[0].weight.grad.abs().max() > 0.01
    assert_same_gradients(module, plain, 5e-3)


def test_sums_are_kept_in_float32():
    """In bfloat16, 256 + 1 is 256."""

    class Total(nn.Linear):
        def forward(self, x):
            return super().forward(x).sum()

    x = torch.ones(384, 1, dtype=torch.bfloat16)
    module = split(Example(Total(1, 1, dtype=x.dtype), (x,)), 384)
    module(x).backward()
    assert module.weight.grad.item() == 384


def test_rows_on_another_dimension():
    class Recurrent(nn.GRU):
        def forward(self, x, state):
            return super().forward(x, state)[0].square().mean()

    example = Example(
        Recurrent(4, 8).double(), (torch.randn(7, 6, 4).double(), torch.randn(1, 6, 8).double())
    )
    plain = copy.deepcopy(example.model)
    assert_same_step(split(example, batch_dims=1), plain, example)


def test_dropout_is_repeated_for_a_loss_outside():
    """The layer is linear, so its output tells which mask the gradient must have."""
    x = torch.randn(12, 64).double()
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5)).double()
    output = split(Example(model, (x,)), 3)(x)
    state = torch.get_rng_state()
    output.sum().backward()
    assert torch.equal(state, torch.get_rng_state())
    assert_close(model[0].bias.grad, 2.0 * (output != 0).sum(0).double())
    assert 0.4 < (output == 0).double().mean() < 0.6
    assert not torch.equal(output[:4] == 0, output[4:8] == 0)


def test_a_weight_that_changes_before_the_second_forward_is_named():
    example, _ = row_example(ENDINGS["contrastive"])
    loss = example.loss(split(example))
    example.model.first[0].weight.data.mul_(2)
    with pytest.raises(RuntimeError, match=r"first\.0\.weight has been modified"):
        loss.backward()


def test_a_hook_is_called_once_with_all_rows():
    example, plain = row_example(ENDINGS["ignored labels"])
    seen = []
    for model in (example.model, plain):
        model.first.register_forward_hook(lambda module, args, output: seen.append(output.detach()))
    assert_same_step(split(example), plain, example)
    assert len(seen) == 2
    assert_close(*seen)


def tight(example, share, **options):
    profile = fxmeta.profile(*example, output=only_loss)
    budget = int(share * profile.peak_bytes)
    return split(example, "auto", budget=budget, output=only_loss, **options)


def test_auto_splits_only_to_save_memory_and_never_changes_the_draws():
    sizes = dict(rows=16, length=128, width=64)
    assert tight(BUILDERS["gpt2"](**sizes), 1.1).plan.micro_batches == 1
    assert tight(BUILDERS["gpt2"](**sizes), 0.3).plan.micro_batches > 1
    assert tight(BUILDERS["gpt2"](dropout=0.1, **sizes), 0.5).plan.micro_batches == 1
    assert tight(BUILDERS["resnet"](rows=16, side=64), 0.7).plan.micro_batches == 1


def test_more_memory_never_gives_a_slower_plan():
    example = BUILDERS["gpt2"](rows=8, length=128, width=64)
    with pytest.raises(fxmeta.BudgetError) as refusal:
        split(example, "auto", budget=1)
    least = refusal.value.minimum_bytes
    plans = [split(example, "auto", budget=int(least * 1.3**n)).plan for n in range(6)]
    assert all(plan.peak_bytes <= plan.budget for plan in plans)
    assert [plan.seconds for plan in plans] == sorted(
        (plan.seconds for plan in plans), reverse=True
    )
    assert plans[0].micro_batches == 8 and "8 micro-batches" in str(plans[0])


@pytest.mark.parametrize(("dtype", "output"), [(torch.float32, only_loss), (torch.bfloat16, None)])
@pytest.mark.parametrize("outside", [False, True])
def test_the_predicted_peak_is_the_real_one(dtype, output, outside):
    example = BUILDERS["gpt2"](rows=16, length=128, width=128, vocab=512)
    example.model.to(dtype)
    if outside:
        del example.kwargs["labels"]
        output = lambda out: out.logits
    module = split(example, output=output, measure=True)
    optimizer = torch.optim.AdamW(module.parameters())

    def step():
        found = module(**example.kwargs)
        results = [found] if output else [x for x in found.values() if torch.is_tensor(x)]
        torch.autograd.backward(results, [torch.ones_like(x) for x in results])
        optimizer.step()
        optimizer.zero_grad()

    peak = fxmeta.measure_peak(step)
    assert peak <= 1.005 * module.plan.peak_bytes <= 1.1 * peak


@pytest.mark.parametrize("count", [1, 8])
def test_an_inputs_own_gradient_is_counted_with_those_that_accumulate(count):
    def smallest(**options):
        example, _ = row_example(ENDINGS["ignored labels"], rows=64, length=64)
        example.args[0].requires_grad_()
        with pytest.raises(fxmeta.BudgetError) as refusal:
            split(example, count, budget=1, measure=True, **options)
        least = refusal.value.minimum_bytes
        return example, split(example, count, budget=least, measure=True, **options)

    example, module = smallest()
    example.loss(module).backward()
    module.zero_grad()
    with pytest.warns(UserWarning, match="the inputs' .grad"):
        example.loss(module)

    example, module = smallest(accumulate=True)
    optimizer = torch.optim.AdamW(module.parameters())

    def step():
        for _ in range(2):
            example.loss(module).backward()
        optimizer.step()

    peak = fxmeta.measure_peak(step)
    assert peak <= 1.005 * module.plan.budget <= 1.1 * peak


def test_a_number_that_cant_be_kept_to_is_refused_by_name():
    with pytest.raises(ValueError, match=r"micro_batches=2 .*batch_norm in resnet\.embedder"):
        split(BUILDERS["resnet"](), 2)
    with pytest.raises(ValueError, match="only 4 rows"):
        split(BUILDERS["gpt2"](), 5)
    with pytest.raises(ValueError, match=r"in transformer\.h\.0 .* runs as it is"):
        split(BUILDERS["gpt2"](use_cache=False), 2, leaves=["transformer.h.0"])
    example, _ = row_example(lambda m, h, y: sum(F.relu(row).sum() for row in h))
    with pytest.raises(ValueError, match="fixes the batch's size"):
        split(example)
    for odd in (0, 2.0, "4", True):
        with pytest.raises(ValueError, match="micro_batches must be"):
            split(example, odd)


def test_a_copy_keeps_its_number():
    example = BUILDERS["mlp"]()
    module = pickle.loads(pickle.dumps(split(example)))
    example.loss(module).backward()
    assert module.plan.micro_batches == 4


def test_the_first_call_may_be_under_a_reentrant_checkpoint():
    plain = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).double()
    x = torch.randn(8, 8, dtype=torch.float64, requires_grad=True)
    module = ckptsolve.fit(copy.deepcopy(plain), (x,), budget="1GiB", micro_batches=2)
    for side in (module, plain):
        checkpoint(side, x, use_reentrant=True).sum().backward()
    assert_same_gradients(module, plain)
