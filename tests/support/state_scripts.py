"""Scripts that use the Python around a model. Each yields what must be as in plain PyTorch."""

import collections
import contextvars
import dataclasses
import enum
import functools
import logging.handlers
import math
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import prune

from support.state import Net, batch, step

SCRIPTS = {}
GAIN = 1.0


def script(function):
    SCRIPTS[function.__name__] = function
    return function


@script
def hook_takes_features(plan):
    net, found = Net(), {}
    net.a.register_forward_hook(lambda module, args, out: found.update(x=args[0], h=out))
    model = plan(net)
    assert not found
    for _ in range(2):
        yield step(model, extra=lambda: found["h"].abs().mean()), found
    with torch.no_grad():
        yield model(batch(5)), found


@script
def hooks_come_and_go(plan):
    net, log = Net(), []
    model = plan(net, budget="1GiB")
    handles = [
        net.b.register_forward_pre_hook(lambda module, args: log.append(args[0].sum().item())),
        net.a.register_forward_hook(
            lambda module, args, out: log.append(float(out.max().detach()))
        ),
        net.register_forward_hook(lambda module, args, kw, out: log.append(out), with_kwargs=True),
        net.a.register_forward_hook(lambda module, args, out: out * 2),
        net.b.register_forward_pre_hook(lambda module, args: args[0] + 1),
    ]
    for handle in handles:
        yield step(model), log
        handle.remove()
    yield step(model), log


@script
def hook_runs_once_a_call(plan):
    net, calls = Net(), collections.Counter()
    for module in net.children():
        module.register_forward_hook(lambda module, args, out: calls.update([out.shape[0]]))
    model = plan(net)
    for rows in (256, 7, 1):
        yield step(model, batch(rows)), dict(calls)


@script
def hook_removes_itself(plan):
    net, log = Net(), []

    def once(module, args, out):
        log.append(out.mean())
        handle.remove()

    handle = net.a.register_forward_hook(once)
    model = plan(net)
    for _ in range(3):
        yield step(model), log


@script
def hook_on_every_module(plan):
    net, log = Net(), []
    model = plan(net, budget="1GiB")

    def note(module, args, out):
        if isinstance(module, nn.Linear):
            log.append(out.sum().item())

    with nn.modules.module.register_module_forward_hook(note):
        yield step(model), log
    yield step(model), log


@script
def hook_sees_a_tensor_that_changes_in_place(plan):
    net, found = Net(lambda net, h: net.c(h).relu_(), c=nn.Linear(8, 8)), []
    net.c.register_forward_hook(lambda module, args, out: found.extend([out.min().item(), out]))
    yield step(plan(net), extra=lambda: found[1].mean()), found


@script
def hooks_that_read_values_take_turns_with_forward(plan):
    def middle(net, h):
        net.made = {"log": []}
        for net.phase in range(3):
            log.append(net.phase)
            net.made["log"].append(h.mean())
            h = net.c(h)
        return h

    def hook(module, args, out):
        value = out.max().item()
        log.append([net.phase, value])
        net.made["log"].append(value)

    net, log = Net(middle, c=nn.Linear(8, 8)), []
    net.c.register_forward_hook(hook)
    model = plan(net)
    for _ in range(2):
        yield step(model), log, net.made


@script
def hooks_that_a_flag_turns_on(plan):
    net, flags = Net(lambda net, h: net.c(h), c=nn.LeakyReLU(0.5)), {"on": False}

    def set_slope(slope, module, *_):
        if flags["on"]:
            module.negative_slope = slope

    net.a.register_forward_hook(lambda module, args, out: out * 2 if flags["on"] else None)
    net.c.register_forward_pre_hook(functools.partial(set_slope, 0.1))
    net.c.register_forward_hook(functools.partial(set_slope, 0.5))
    model = plan(net)
    for flags["on"] in (False, True, False):
        yield step(model)


@script
def hook_that_starts_late_reads_what_forward_left(plan):
    def middle(net, h):
        for _ in range(2):
            net.last = h.softmax(-1)
            h = net.c(h * net.last)
        return h

    net, log = Net(middle, c=nn.Linear(8, 8), step=0), []
    net.c.register_forward_hook(lambda *_: log.append(net.last.max().item()) if net.step else None)
    model = plan(net)
    for net.step in range(2):
        yield step(model), list(log)


@script
def hook_logs_once_a_call(plan):
    net, logger, handler = Net(), logging.Logger("own"), logging.handlers.BufferingHandler(9)
    logger.addHandler(handler)
    net.a.register_forward_hook(lambda module, args, out: logger.info("%d", out.shape[0]))
    model = plan(net)
    for _ in range(2):
        yield step(model), [int(record.getMessage()) for record in handler.buffer]


@script
def leaf_whose_hook_is_gone_by_backward(plan):
    net = Net(lambda net, h: net.c(h).sin().cos(), c=nn.Linear(8, 8))
    model, x = plan(net, leaves=["a", "c"]), batch()
    with (
        net.a.register_forward_hook(lambda module, args, out: out * 3),
        net.c.register_forward_hook(lambda module, args, out: out * 3),
    ):
        loss = model(x)
    loss.backward()
    yield [parameter.grad for parameter in model.parameters()]


@script
def cache_keyed_by_a_size(plan):
    def middle(net, h):
        if len(h) not in net.ramps:
            net.ramps[len(h)] = torch.linspace(0, 1, len(h))[:, None]
        return h + net.ramps[len(h)]

    model = plan(Net(middle, ramps={}))
    for rows in (256, 256, 64):
        yield step(model, batch(rows)), list(model.ramps)


@script
def functions_changed_in_place(plan):
    def middle(net, h, gain=1.0):
        return net.c(h) * gain

    model = plan(Net(middle, c=nn.GELU()))
    middle.__defaults__ = (2.0,)
    yield step(model)
    middle.__code__ = (lambda net, h, gain: net.c(h) + gain).__code__
    yield step(model)
    with mock.patch("torch.nn.functional.gelu", lambda h, approximate: h * 3):
        yield step(model)


@script
def types_of_sizes_and_tensors(plan):
    def middle(net, h):
        facts = isinstance(h.shape[0], int), type(h.shape[0] / 2) is float, type(h) is torch.Tensor
        return h * sum(facts)

    yield step(plan(Net(middle)))


@script
def hook_feeds_forward(plan):
    net = Net(lambda net, h: h + net.skips.pop(), skips=[])
    net.a.register_forward_hook(lambda module, args, out: net.skips.append(out))
    model = plan(net)
    for _ in range(2):
        yield step(model), net.skips


@script
def hook_computes_with_weights(plan):
    net, found = Net(), {}
    net.b.register_forward_hook(lambda module, *_: found.update(norm=module.weight.norm()))
    yield step(plan(net), extra=lambda: found["norm"]), found


@script
def pruned_weight(plan):
    net = Net()
    prune.l1_unstructured(net.a, "weight", 0.5)
    model = plan(net)
    for _ in range(2):
        yield step(model), net.a.weight


@script
def losses_left_everywhere(plan):
    @dataclasses.dataclass
    class Record:
        value: torch.Tensor
        rows: int

    def middle(net, h):
        net.penalty = h.abs().mean()
        net.losses.append(Record(h.square().mean(), len(h)))
        net.a.table["max"] = (h.max(), "text")
        return h

    net = Net(middle, losses=[])
    net.a.table = {}
    model = plan(net)
    assert (net.losses, net.a.table, hasattr(net, "penalty")) == ([], {}, False)
    for rows in (256, 9):
        extra = lambda: model.penalty + net.losses[-1].value + net.a.table["max"][0]
        yield step(model, batch(rows), extra=extra), [vars(each) for each in net.losses]


@script
def counters(plan):
    def middle(net, h):
        net.calls += 1
        net.seen["rows"] += h.shape[0]
        net.total += h.detach().mean()
        return h * min(1.0, net.calls / 3) * math.cos(net.seen["rows"] / 1000)

    net = Net(middle, calls=0, seen={"rows": 0}, total=torch.zeros(()))
    model = plan(net, budget="1GiB")
    for rows in (256, 30, 30, 256, 4):
        yield step(model, batch(rows)), net.calls, net.seen, net.total


@script
def carried_state(plan):
    def middle(net, h):
        out = h + sum(net.recent) + (0 if net.last is None else net.last)
        net.last = h.detach().mean(0)
        net.recent.append(net.last * 2)
        return out

    net = Net(middle, last=None, recent=collections.deque(maxlen=2))
    model = plan(net, budget="1GiB")
    for index in range(6):
        yield step(model, batch()), list(net.recent)
        if index == 3:
            net.last = None


@script
def buffers_assigned_anew(plan):
    def middle(net, h):
        net.mean = 0.5 * net.mean + h.detach().mean(0)
        if net.table is None:
            net.table = torch.arange(8.0)
        return h + net.mean + net.table

    net = Net(middle, mean=nn.Buffer(torch.zeros(8)))
    net.register_buffer("table", None)
    model = plan(net, budget="1GiB")
    for _ in range(3):
        before = net.mean
        yield step(model), before, net.mean, net.table


@script
def cached_tensors(plan):
    ramp = functools.lru_cache(lambda n: torch.arange(n) / n)

    class Cached(Net):
        @functools.cached_property
        def offset(self):
            return torch.ones(8)

    model = plan(Cached(lambda net, h: h * ramp(8) + net.offset), budget="1GiB")
    for _ in range(3):
        yield step(model), ramp(8), model.offset


@script
def arguments_that_forward_fills(plan):
    def middle(net, h, found):
        found["h"] = h
        found["all"].append(h.sum())
        return h

    model = plan(Net(middle), batch(), {"all": []})
    found = {"all": []}
    yield step(model, batch(), found, extra=lambda: found["h"].mean()), found


class Mode(enum.Enum):
    PLAIN, NEGATED = range(2)


@script
def settings_of_every_kind(plan):
    class Layer(Net):
        scale = 1.0

    class Slotted:
        __slots__ = ("value",)

    def middle(net, h):
        h = net.activation(h) * type(net).scale * GAIN * gain * net.config.inner.gains[1]
        h = h * net.slotted.value * float(net.array[0]) * variable.get() * local.value
        return (-h if net.mode is Mode.NEGATED else h) + getattr(net, "shift", 0) + net.tensor

    gain, variable, local = 1.0, contextvars.ContextVar("gain", default=1.0), threading.local()
    config = SimpleNamespace(inner=SimpleNamespace(gains=[0, 1.0]))
    net = Layer(middle, activation=F.gelu, mode=Mode.PLAIN, config=config, slotted=Slotted())
    net.array, net.tensor, net.slotted.value, local.value = np.ones(2), torch.zeros(8), 1.0, 1.0
    globals()["GAIN"] = 1.0
    model = plan(net, budget="1GiB")
    for change in (
        lambda: setattr(model, "activation", F.silu),
        lambda: setattr(model, "mode", Mode.NEGATED),
        lambda: setattr(Layer, "scale", 1.1),
        lambda: globals().update(GAIN=0.9),
        lambda: config.inner.gains.__setitem__(1, np.float32(1.2)),
        lambda: setattr(config, "inner", SimpleNamespace(gains=[0, 0.7])),
        lambda: setattr(net.slotted, "value", 1.3),
        lambda: net.array.fill(0.8),
        lambda: variable.set(1.4),
        lambda: setattr(local, "value", 0.6),
        lambda: setattr(model, "shift", 0.2),
        lambda: net.tensor.fill_(0.1),
        lambda: setattr(model, "tensor", torch.full((8,), 0.3)),
    ):
        change()
        yield step(model)
    gain = 1.5
    yield step(model)


@script
def forward_replaced(plan):
    model = plan(Net(), budget="1GiB")
    first = model.forward
    model.forward = lambda x: first(x) * 2
    yield step(model), first(batch())
    model.a.forward = lambda x: x * 3
    yield step(model)
    del model.forward
    yield step(model)


@script
def activation_replaced(plan):
    model = plan(Net(lambda net, h: net.act(h), act=nn.ReLU()), budget="1GiB")
    model.act = nn.Sigmoid()
    yield step(model)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


@script
def numbers_on_a_schedule(plan):
    def middle(net, h, temperature):
        h = Reversal.apply(h, net.p) / temperature + (1 - net.p) * h.clamp(max=net.p)
        return F.leaky_relu(h, net.p) + torch.tensor(net.p) + (h if net.p > 0.5 else 0)

    net = Net(middle, p=0.1)
    model = plan(net, batch(), 1.0, budget="1GiB")
    for index in range(1, 9):
        net.p = index / 10
        yield step(model, batch(), 1 + index / 4)


@script
def attention_kernel_chosen_in_forward(plan):
    def middle(net, h):
        heads = h.view(4, 2, -1, 8)
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(heads, heads, heads).flatten(0, 2)

    yield step(plan(Net(middle)))


class Router(nn.Linear):
    """Looks at values, counts, and leaves a loss behind."""

    def __init__(self):
        super().__init__(8, 8)
        self.calls, self.log, self.seen, self.gain = 0, [], torch.zeros(()), 1.0

    def forward(self, h):
        self.calls += 1
        self.seen += 1
        self.log.append(int(h.argmax()))
        h = super().forward(h).tanh()
        self.loss = h.square().mean()
        return h * self.calls * self.gain


@script
def leaf_with_state(plan):
    def middle(net, h):
        net.router.gain = 0.5
        return net.router(h).sin() + net.router.loss

    net = Net(middle, router=Router())
    model = plan(net, leaves=["router"])
    for _ in range(3):
        router = net.router
        yield router.calls, router.log, router.seen, router.gain
        yield step(model, extra=lambda: net.router.loss)


@script
def backward_that_logs(plan):
    log, total = [], torch.zeros(())

    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            log.append(gradient.norm())
            total.add_(1)
            return gradient * 2

    net = Net(lambda net, h: net.c(Logged.apply(h)), c=nn.Linear(8, 8))
    net.c.register_full_backward_hook(lambda module, _, out: log.append(out[0].sum().item()))
    model = plan(net, leaves=["c"], measure=True, budget="1GiB")
    yield log, total
    yield step(model), log, total
