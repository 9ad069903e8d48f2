"""What can't be reproduced is refused by name, and leaves the user's objects as they were."""

import copy
import io
import logging
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import fxmeta
from support.state import Net, assert_as_plain, batch, roomy, step, tight


def leaves_a_closure(net, h):
    net.later = lambda: h
    return h


def seeds(net, h):
    torch.manual_seed(3)
    return h + torch.rand(8)


def freezes(net, h):
    net.b.weight.requires_grad_(False)
    return h


def adds_a_layer(net, h):
    net.extra = nn.ReLU()
    return h


def leaves_a_lock(net, h):
    net.lock = threading.Lock()
    return h


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda net, h: h * next(net.iterator), "file or iterator iterator"),
        (lambda net, h: h * net.file.write("x"), "file or iterator file"),
        (seeds, "seeds torch's random numbers"),
        (freezes, "freezes or unfreezes"),
        (adds_a_layer, "changes its layer or parameter 'extra'"),
        (leaves_a_closure, "can't be copied .* in later"),
        (leaves_a_lock, "can't be copied .* in lock"),
    ],
)
def test_a_write_that_cannot_be_done_again(middle, message):
    def state():
        layers = list(net.modules()), [p.requires_grad for p in net.parameters()]
        streams = net.file.getvalue(), list(copy.copy(net.iterator))
        return torch.get_rng_state().tolist(), layers, streams, list(vars(net))

    net, x = Net(middle, iterator=iter([1, 2]), file=io.StringIO()), batch()
    before = state()
    with pytest.raises(fxmeta.CaptureError, match=message) as caught:
        fxmeta.capture(net, (x,))
    assert "The model (Net)" in str(caught.value) and f"at {__file__}:" in str(caught.value)
    assert state() == before


@pytest.mark.filterwarnings("ignore:.*runs as it is")
@pytest.mark.parametrize(
    "middle",
    [
        lambda net, h: h * net.python.random(),
        lambda net, h: h * net.numpy.random(),
        lambda net, h: h * random.random(),
        lambda net, h: h * np.random.rand(),
        lambda net, h: h + torch.rand(8, generator=net.torch),
        lambda net, h: h * torch.empty(8).normal_(generator=net.torch),
    ],
)
def test_other_generators_draw_once_a_call_and_not_while_planning(middle):
    def script(plan):
        random.seed(0), np.random.seed(0)
        own = {"python": random.Random(0), "numpy": np.random.default_rng(0)}
        model = plan(Net(middle, torch=torch.Generator().manual_seed(0), **own), measure=True)
        yield from (step(model) for _ in range(3))

    assert_as_plain(script, tight)


def test_a_clock_in_forward():
    with pytest.raises(fxmeta.CaptureError, match=r"Two captures .* differ. It uses time\."):
        fxmeta.capture(Net(lambda net, h: h * time.perf_counter()), (batch(),))


def test_a_capture_that_fails_halfway_undoes_its_writes():
    class Frozen(dict):
        def __setitem__(self, key, value):
            raise TypeError("frozen")

    def middle(net, h):
        net.calls += net.config["step"]
        net.log.append(h)
        net.table.pop("old")
        net.last = h
        raise KeyError("the model's own")

    net = Net(middle, calls=0, log=[1], table={"old": 1, "new": 2}, config=Frozen(step=1))
    members, weight = dict(vars(Net)), net.a.weight
    with pytest.raises(KeyError, match="the model's own"):
        fxmeta.capture(net, (batch(),))
    assert (net.calls, net.log, net.config) == (0, [1], {"step": 1})
    assert list(net.table) == ["old", "new"] and not hasattr(net, "last")
    assert dict(vars(Net)) == members and net.a.weight is weight


def test_a_hook_that_reads_a_value_and_then_changes_the_output():
    net = Net()
    net.a.register_forward_hook(lambda module, args, out: out / out.max().item())
    with pytest.raises(fxmeta.CaptureError, match=r"A hook of a changes (?s:.*)leaves=\['a'\]"):
        step(roomy(net))
    torch.testing.assert_close(step(roomy(net, leaves=["a"])), step(net))


@pytest.mark.parametrize("name", ["gain", "scale", "set_in_forward"])
def test_a_hook_that_reads_a_value_and_then_changes_what_forward_reads(name):
    def middle(net, h):
        net.set_in_forward = 1.0
        return net.c(h) * net.gain * net.scale * net.set_in_forward

    def hook(module, args, out):
        value = out.max().item()
        net.scale.fill_(value) if name == "scale" else setattr(net, name, value)

    net = Net(middle, c=nn.Linear(8, 8), gain=1.0, scale=nn.Buffer(torch.ones(())))
    net.c.register_forward_hook(hook)
    with pytest.raises(fxmeta.CaptureError, match=f"A hook of c changes .*{name}"):
        step(roomy(net))


def rounds_its_output(module, args, out):
    out.data = out.data.round()


def clears_a_column(module, args, out):
    out.detach().numpy()[:, 0] = 0


@pytest.mark.parametrize("hook", [rounds_its_output, clears_a_column])
def test_a_hook_that_writes_where_no_op_shows_it(hook):
    net = Net()
    net.a.register_forward_hook(hook)
    with pytest.raises(fxmeta.CaptureError, match=r"A hook of a changes (?s:.*)leaves=\['a'\]"):
        step(roomy(net))
    torch.testing.assert_close(step(tight(net, leaves=["a"])), step(net))


@pytest.mark.parametrize("leaves", [[], ["a"]])
@pytest.mark.parametrize("is_assigned", [True, False])
def test_a_hook_that_writes_to_a_weights_data(is_assigned, leaves):
    def hook(module, args):
        if is_assigned:
            module.weight.data = module.weight.data.sign()
        else:
            module.weight.data.mul_(args[0].max().item())

    net = Net()
    net.a.register_forward_pre_hook(hook)
    before = net.a.weight.detach().clone()
    with pytest.raises(fxmeta.CaptureError, match=r"(changes|writes in place to) .*weight"):
        step(roomy(net, leaves=leaves))
    assert torch.equal(net.a.weight, before)


def test_hooks_that_set_a_value_and_put_it_back():
    net = Net(lambda net, h: net.c(h), c=nn.LeakyReLU(0.5))
    net.c.register_forward_pre_hook(lambda m, a: setattr(m, "negative_slope", a[0].max().item()))
    net.c.register_forward_hook(lambda m, *_: setattr(m, "negative_slope", 0.5))
    with pytest.raises(fxmeta.CaptureError, match=r"changes c\.negative_slope"):
        step(roomy(net))


def test_a_weights_data_that_changes_before_recomputation():
    net = Net(lambda net, h: h * net.c(h).sin().cos(), c=nn.Linear(8, 8).requires_grad_(False))
    loss = tight(net)(batch())
    for parameter in net.parameters():
        parameter.data.mul_(0.5)
    with pytest.raises(RuntimeError, match=r"(weight|bias) has been modified .* recomputes"):
        loss.backward()


def test_a_hook_that_reads_a_buffers_value_before_its_update():
    net, log = Net(lambda net, h: net.norm(h), norm=nn.BatchNorm1d(8)), []
    net.norm.register_forward_hook(lambda m, *_: log.append(m.running_mean.sum().item()))
    step(roomy(net))
    assert log == [net.norm.running_mean.sum().item()]
    net.norm.register_forward_pre_hook(lambda m, _: log.append(m.running_mean.sum().item()))
    with pytest.raises(fxmeta.CaptureError, match=r"norm.*running_mean.*goes on to update"):
        step(roomy(net))


def test_the_gradient_of_a_tensor_from_the_middle():
    net, found = Net(), []
    net.a.register_forward_hook(lambda module, args, out: found.append(out))
    loss = roomy(net)(batch())
    found[0].retain_grad()
    with pytest.raises(fxmeta.CaptureError, match="retains its gradient"):
        loss.backward()


@pytest.mark.parametrize("with_weights", [False, True])
def test_autograd_grad_of_a_tensor_from_the_middle(with_weights):
    net, found = Net(), []
    net.a.register_forward_hook(lambda module, args, out: found.append(out))
    model, x, weights = roomy(net), batch(), list(net.parameters())
    loss = model(x) + found[-1].mean()
    with pytest.raises(fxmeta.CaptureError, match=r"is given to autograd\.grad"):
        torch.autograd.grad(loss, [found[-1], *weights * with_weights])
    got, want = (torch.autograd.grad(m(x) + found[-1].mean(), weights) for m in (model, net))
    torch.testing.assert_close(got, want)


def test_a_kept_tensor_that_forward_makes_need_a_gradient_warns():
    net, found = Net(), []
    net.a.requires_grad_(False).register_forward_hook(
        lambda module, args, out: found.append(out.requires_grad_())
    )
    with pytest.warns(UserWarning, match=r"A tensor from a .* Its \.grad stays None"):
        fxmeta.capture(net, (batch(),))


def test_a_leaf_that_shares_a_counter_with_forward():
    class Counting(nn.Module):
        calls = 0

        def forward(self, h):
            self.calls += 1
            return h

    net = Net(lambda net, h: net.c(h) * net.c.calls, c=Counting())
    with pytest.raises(fxmeta.CaptureError, match=r"shares c\.calls between the leaf"):
        fxmeta.capture(net, (batch(),), leaves=["c"])
    assert net.c.calls == 0


def test_printing_in_forward_warns_that_it_stops():
    with pytest.warns(UserWarning, match=f"prints(?s:.*){__file__}"):
        fxmeta.capture(Net(lambda net, h: print("here") or h), (batch(),))


def test_logging_a_tensor_in_forward_warns_and_shows_no_fake(caplog):
    logger = logging.getLogger("training")
    with pytest.warns(UserWarning, match=f"logs a tensor(?s:.*){__file__}"):
        fxmeta.capture(Net(lambda net, h: logger.warning("%s", h.mean()) or h), (batch(),))
    assert not [record for record in caplog.records if record.name == "training"]


def test_a_layer_that_the_first_call_replaces_is_planned_after_that_call():
    def settles(net, h):
        if isinstance(net.activation, nn.ReLU):
            net.activation = nn.Tanh()
        return net.activation(h)

    net, x = Net(settles), batch()
    net.activation = nn.ReLU()
    plain = copy.deepcopy(net)
    with pytest.raises(fxmeta.CaptureError, match="call the model before planning"):
        roomy(net, x)
    net(x)
    torch.testing.assert_close(step(roomy(net, x), x), step(plain, x))


@pytest.mark.parametrize("victim", ["c.weight", "args"])
def test_one_value_that_changes_unversioned_at_a_late_step(victim):
    class Scaled(Net):
        def forward(self, x):
            return super().forward((x * 2).sin().cos())

    net = Scaled(lambda net, h: h * net.c(h).sin().cos(), c=nn.Linear(8, 8).requires_grad_(False))
    model, x = tight(net), batch()
    for _ in range(2):
        step(model)
    loss = model(x)
    (x if victim == "args" else net.c.weight).numpy()[-1, -1] += 1
    with pytest.raises(RuntimeError, match=f"{victim}.* has been modified .* recomputes"):
        loss.backward()
    assert all(p.grad is None for p in net.parameters())
