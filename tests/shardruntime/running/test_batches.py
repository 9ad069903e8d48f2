"""Whole and local batches, and sizes other than the example's."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fxmeta
from fxmeta.hardware.peak import Rise
from support.models import Example
from support.parity import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    count_plans,
    pair,
    sliced,
)
from support.ranks import on_ranks, parallel


def own_rows(example, counts, length=None):
    start = sum(counts[: dist.get_rank()])
    return sliced(example, slice(start, start + counts[dist.get_rank()]), length)


@pytest.mark.parametrize(("name", "strategy"), [("llama", "tensor"), ("resnet", "fsdp")])
@on_ranks(2)
def test_local_batches_of_any_number_of_rows(name, strategy):
    example, plain = pair(name, rows=6)
    module = parallel(own_rows(example, (3, 3)), batch="local", strategy=strategy)
    for counts in ((3, 3), (2, 2), (1, 3), (2, 0), (0, 2), (1, 1)):
        whole = sliced(example, slice(sum(counts)))
        assert_same_step(module, plain, whole, own_rows(example, counts))
    assert count_plans(module) == 1


@on_ranks(2)
def test_a_loss_computed_outside_trains_as_with_ddp():
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    data = TensorDataset(torch.randn(22, 6).double(), torch.randint(3, (22,)))
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    module = parallel(Example(model, (next(iter(loader))[0],)), batch="local", strategy="fsdp")
    for side in (ddp, module):
        optimizer = torch.optim.AdamW(side.parameters(), 0.01)
        for x, y in loader:
            nn.functional.cross_entropy(side(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(module.module, ddp.module)


@pytest.mark.parametrize(("name", "strategy"), [("gpt2", "fsdp"), ("llama", "tensor")])
@on_ranks(2)
def test_local_batches_may_differ_in_length(name, strategy):
    """Rank 1's rows are padded at their end, so cutting that off changes nothing."""
    example, plain = pair(name, rows=4, length=16)
    module = parallel(own_rows(example, (2, 2)), batch="local", strategy=strategy)
    assert not example.kwargs["attention_mask"][2:, 11:].any()
    for length in (11, 14):
        own = own_rows(example, (2, 2), length if dist.get_rank() else None)
        assert_same_step(module, plain, example, own)
    assert count_plans(module) == (1 if strategy == "fsdp" else 2)


@on_ranks(2)
def test_the_example_itself_may_differ_in_length():
    example, plain = pair("bert", rows=4, length=16)
    own = own_rows(example, (2, 2), 12 if dist.get_rank() else None)
    module = parallel(own, batch="local", strategy="auto")
    assert_same_step(module, plain, example, own)
    assert_same_step(module, plain, example, own_rows(example, (2, 2)))
    assert count_plans(module) == 1


class MixesRows(nn.Linear):
    def forward(self, x):
        return (super().forward(x).cumsum(0) ** 2).mean()


@on_ranks(2)
def test_lengths_that_cannot_differ_are_refused():
    x = torch.randn(2, 5, 4)
    module = parallel(Example(MixesRows(4, 4), (x,)), batch="local")
    with pytest.raises(ValueError, match=r"[Pp]ad"):
        module(x[:, : 3 + dist.get_rank()])


@on_ranks(2)
def test_different_data_under_a_global_batch_is_caught():
    example, _ = pair("mlp")
    module = parallel(example)
    with pytest.raises(ValueError, match=r"disagree on args\[0\].*batch='local'"):
        module(example.args[0] + dist.get_rank(), example.args[1])
    assert example.loss(module).isfinite()


@on_ranks(2)
def test_all_ranks_start_from_rank_0():
    example, plain = pair("resnet")
    with torch.no_grad():
        for tensor in example.model.state_dict().values():
            tensor += dist.get_rank()
    assert_same_step(parallel(example, strategy="fsdp"), plain, example)


@on_ranks(2)
def test_smaller_inputs_share_the_plan_and_a_larger_one_gets_its_own():
    example, plain = pair("gpt2", rows=6, length=16, layers=1)
    module = parallel(sliced(example, slice(4), 12), strategy="data")
    for rows, length in ((4, 12), (3, 5), (1, 9), (2, 2)):
        assert_same_step(module, plain, sliced(example, slice(rows), length))
    assert count_plans(module) == 1
    assert_same_step(module, plain, example)
    assert count_plans(module) == 2


@on_ranks(2)
def test_a_larger_input_that_cannot_fit_is_refused():
    example, plain = pair("mlp", rows=4096)
    small = sliced(example, slice(8))
    module = parallel(small, budget="700KiB")
    with pytest.raises(fxmeta.BudgetError, match="larger than the example"):
        example.loss(module)
    assert_same_step(module, plain, small)


@pytest.mark.parametrize("count", [int, torch.tensor])
@on_ranks(2)
def test_accumulation_weighted_by_tokens(count):
    example, plain = pair("llama", rows=8, layers=1)
    tokens = int((example.kwargs["labels"][:, 1:] != -100).sum())
    parts = [own_rows(sliced(example, slice(i, i + 4)), (2, 2)).kwargs for i in (0, 4)]
    first = Example(example.model, (), parts[0] | {"num_items_in_batch": count(tokens)})
    module = parallel(first, batch="local", strategy="fsdp", accumulate=True)
    with module.no_sync():
        first.loss(module).backward()
    module(**parts[1], num_items_in_batch=count(tokens)).loss.backward()
    example.loss(plain).backward()
    assert_same_gradients(module, plain)
    module(**parts[1], num_items_in_batch=count(tokens - 5))
    assert count_plans(module) == 1
    with pytest.raises(ValueError, match="disagree on num_items_in_batch"):
        module(**parts[1], num_items_in_batch=count(tokens + dist.get_rank()))


@pytest.mark.parametrize("batch", ["global", "local"])
@on_ranks(2)
def test_outputs_are_plain_tensors_of_the_rows_given(batch):
    example, plain = pair("llama", layers=1)
    own = own_rows(example, (2, 2)) if batch == "local" else example
    output = parallel(own, batch=batch, strategy="tensor")(**own.kwargs)
    rows = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2) if batch == "local" else slice(4)
    assert type(output.logits) is torch.Tensor
    assert_close(output.logits, plain(**example.kwargs).logits[rows])


class WholeSum(torch.autograd.Function):
    """It has no rule, so its input is gathered."""

    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.expand(ctx.shape)


class Gathering(nn.Linear):
    def forward(self, x):
        return WholeSum.apply(super().forward(x))


@on_ranks(2)
def test_a_smaller_batch_that_does_not_divide_keeps_the_budget():
    example = Example(Gathering(4, 1024), (torch.randn(512, 4),))
    module = parallel(example, strategy="data", optimizer=None)
    uneven = sliced(example, slice(511))
    uneven.loss(module).backward()
    with Rise() as rise:
        uneven.loss(module).backward()
    assert 0.95 * module.plan.peak_bytes < rise.peak_bytes <= module.plan.peak_bytes
