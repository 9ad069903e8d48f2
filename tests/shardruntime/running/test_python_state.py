"""The Python around a sharded model is as around the model itself, and ranks must agree on it."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxmeta
import shardruntime
from support.random_state import random_script
from support.ranks import on_ranks
from support.state import Net, assert_as_plain, batch, step
from support.state_scripts import SCRIPTS


def sharded(model, *args, **options):
    defaults = {"mesh": 2, "measure": False, "strategy": "fsdp"}
    return shardruntime.parallelize(model, args or (batch(),), **defaults | options)


@pytest.mark.parametrize("name", SCRIPTS)
@on_ranks(2)
def test_scripts(name):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* keeps being")
        assert_as_plain(SCRIPTS[name], sharded)


@pytest.mark.parametrize("seed", range(100, 104))
@on_ranks(2)
def test_random_state(seed):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* keeps being")
        assert_as_plain(random_script(seed), sharded)


@on_ranks(2)
def test_with_local_batches_a_hook_gets_this_ranks_rows():
    def build():
        torch.manual_seed(0)
        net = Net()
        net.a.register_forward_hook(lambda module, args, out: found.update(h=out))
        return net

    found, x = {}, torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
    want = step(build(), x, extra=lambda: found["h"].abs().mean())[1]
    rows, own = found["h"].chunk(2)[dist.get_rank()], x.chunk(2)[dist.get_rank()]
    got = step(sharded(build(), own, batch="local"), own, extra=lambda: found["h"].abs().mean())[1]
    torch.testing.assert_close((got, found["h"]), (want, rows))


@on_ranks(2)
def test_with_local_batches_carried_rows_and_collectives_are_refused():
    def carries(net, h):
        h = h + net.hidden
        net.hidden = h.detach()
        return h

    torch.manual_seed(0)
    model = sharded(Net(carries, hidden=0.0), batch="local")
    step(model)
    with pytest.raises(fxmeta.CaptureError, match=f"hidden is carried .* the model .{__file__}:"):
        step(model)
    with pytest.raises(fxmeta.CaptureError, match="calls the collective allreduce"):
        sharded(Net(lambda net, h: dist.all_reduce(h.detach()) or h), batch="local")


@on_ranks(2)
def test_with_local_batches_the_gradient_of_a_hooks_tensor_is_refused():
    torch.manual_seed(0)
    net, found = Net(), []
    net.a.register_forward_hook(lambda module, args, out: found.append(out))
    loss = sharded(net, batch="local")(batch())
    with pytest.raises(fxmeta.CaptureError, match=r"is given to autograd\.grad"):
        torch.autograd.grad(loss, found, allow_unused=True)


@on_ranks(2)
def test_a_buffer_that_one_rank_changes_through_data():
    torch.manual_seed(0)
    model = sharded(Net(lambda net, h: h * net.scale, scale=nn.Buffer(torch.ones(8))))
    step(model)
    model.scale.data.add_(dist.get_rank())
    with pytest.raises(ValueError, match="disagree on scale"):
        step(model)


def fail(h):
    raise KeyError("only here")


CHANGES = {
    "training mode": lambda net: net.eval(),
    r"settings\['negate'\]": lambda net: net.settings.update(negate=True),
    "gain": lambda net: setattr(net, "gain", 3.0),
    "offset": lambda net: net.offset.add_(1),
    "the hooks of a": lambda net: net.a.register_forward_hook(lambda m, args, out: out * 2),
    r"a\.bias\.requires_grad": lambda net: net.a.bias.requires_grad_(False),
    "only here": lambda net: setattr(net, "activation", fail),
}


@pytest.mark.parametrize("batches", ["global", "local"])
@on_ranks(2)
def test_ranks_that_differ_all_get_an_error_that_names_it(batches):
    def middle(net, h):
        return net.activation(-h if net.settings["negate"] else h) * net.gain + net.offset

    for name, change in CHANGES.items():
        torch.manual_seed(0)
        settings = dict(settings={"negate": False}, gain=1.0, offset=torch.zeros(8))
        net = Net(middle, activation=torch.relu, **settings)
        model = sharded(net, batch=batches)
        net.unread = dist.get_rank()
        step(model)
        if dist.get_rank() == 1:
            change(net)
        with pytest.raises(Exception, match=name):
            step(model)


@pytest.mark.parametrize("is_tie", [False, True])
@on_ranks(2)
def test_a_new_layer_or_tie_is_refused(is_tie):
    torch.manual_seed(0)
    model = sharded(Net())
    if is_tie:
        model.b.weight = model.a.weight
    else:
        model.b = nn.Linear(8, 8)
    with pytest.raises(ValueError, match=r"b\.weight has been added, removed, replaced or tied"):
        step(model)


@pytest.mark.parametrize("batches", ["global", "local"])
@on_ranks(2)
def test_one_value_that_differs_between_ranks_at_a_late_step(batches):
    torch.manual_seed(0)
    net = Net(lambda net, h, table: h * net.scale + table.mean(0), scale=nn.Buffer(torch.ones(8)))
    x, table = batch(), torch.randn(10_000, 8)
    model = sharded(net, x, table, batch=batches, batch_dims=(0, None))
    step(model, x, table)
    # Strides are no difference.
    step(model, x, table.t().contiguous().t() if dist.get_rank() else table)
    for name, tensor in {"scale": model.scale, r"args\[1\]": table}.items():
        before = tensor.clone()
        tensor.data.view(-1)[-1] += dist.get_rank()
        with pytest.raises(ValueError, match=f"disagree on {name}"):
            step(model, x, table)
        tensor.data.copy_(before)
