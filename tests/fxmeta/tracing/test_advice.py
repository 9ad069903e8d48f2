"""Each kind of advice that a refusal gives is followed, and then the model trains as it should."""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import ckptsolve
import fxmeta
from support import models
from support.parity import assert_same_step
from support.state import Net, assert_as_plain, batch, roomy, step, tight


class Block(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.layer, self.run = nn.Linear(8, 8), run
        self.gain, self.items = torch.ones(8, requires_grad=True), iter(range(1, 99))
        self.table = nn.Buffer(torch.ones(8))

    def forward(self, x):
        return self.run(self, self.layer(x))


def around(run):
    return Net(lambda net, h: net.c(h), c=Block(run))


def hooks_a_tensor(m, h):
    if h.requires_grad:
        h.register_hook(torch.neg)
    return h.sin()


def retains_a_gradient(m, h):
    if h.requires_grad:
        h.retain_grad()
    return h.sin()


def takes_a_gradient(m, h):
    with torch.enable_grad():
        h = h if h.requires_grad else h.detach().requires_grad_()
        return torch.autograd.grad(m.layer(h).sin().sum(), h, create_graph=True)[0]


def assigns_data(m, h):
    h = h * 1
    h.data = h.data.round()
    return h


def takes_an_address(m, h):
    return h * (h.data_ptr() > 0)


def writes_through_a_view(m, h):
    h = h.clone()
    torch.view_as_complex(h.view(-1, 4, 2)).mul_(2)
    return h


def resizes(m, h):
    return h + torch.empty(0).resize_(8).fill_(1)


def reads_a_clock(m, h):
    return h * (1 + time.perf_counter() * 1e-30) + time.perf_counter() * 1e-30


@pytest.mark.parametrize(
    "run",
    [
        hooks_a_tensor, retains_a_gradient, takes_a_gradient, assigns_data, takes_an_address,
        writes_through_a_view, resizes, reads_a_clock,
    ],
)  # fmt: skip
def test_name_the_module_as_a_leaf(run):
    with pytest.raises(fxmeta.CaptureError, match=r"leaves=\[") as caught:
        roomy(around(run))
    if run is not reads_a_clock:
        assert "c (Block)" in str(caught.value) and f"at {__file__}:" in str(caught.value)
    assert_as_plain(lambda plan: [step(plan(around(run), leaves=["c"]))], tight)


def registered(net):
    net.c.gain = nn.Parameter(net.c.gain.detach())


def seeds(m, h):
    torch.manual_seed(1)
    return F.dropout(h)


def freezes(m, h):
    m.layer.bias.requires_grad_(False)
    return h


def clamps_its_weight(m, h):
    m.layer.weight.data.clamp_(-0.1, 0.1)
    return m.layer(h)


def makes_a_closure(m, h):
    m.later = getattr(m, "later", None) or (lambda: h)
    return h


class Closed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, get):
        return x * get()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Given(Closed):
    @staticmethod
    def forward(ctx, x, other):
        return x * other


class Listed(Closed):
    @staticmethod
    def forward(ctx, x, others):
        return x * others[0]


def running(run):
    return lambda net: setattr(net.c, "run", run)


def in_a_hook(net):
    net.c.run, net.c.seen = lambda m, h: h, []
    net.c.register_forward_hook(lambda m, *_: m.seen.append(next(m.items)))


@pytest.mark.parametrize(
    ("run", "advice", "follow"),
    [
        (lambda m, h: h * m.gain, "register it as a parameter", registered),
        (seeds, "do that outside the model", running(lambda m, h: F.dropout(h))),
        (lambda m, h: next(m.items) and h, "in a hook that only looks", in_a_hook),
        (freezes, "between calls", lambda net: net.c.layer.bias.requires_grad_(False)),
        (makes_a_closure, "make it before planning", lambda net: setattr(net.c, "later", print)),
        (resizes, "make a new tensor", running(lambda m, h: h + torch.ones(8))),
        (writes_through_a_view, "compute a new tensor", running(lambda m, h: h * 2)),
        (
            clamps_its_weight,
            "write to a clone",
            running(lambda m, h: F.linear(h, m.layer.weight.clone().clamp_(-0.1, 0.1))),
        ),
        (
            lambda m, h: Closed.apply(h, lambda: m.table),
            "pass that tensor as an argument",
            running(lambda m, h: Given.apply(h, m.table)),
        ),
    ],
)
def test_change_the_model(run, advice, follow):
    with pytest.raises(fxmeta.CaptureError, match=f"at {__file__}:(?s:.*){advice}"):
        roomy(around(run))

    def script(plan):
        follow(net := around(run))
        yield step(plan(net))

    assert_as_plain(script, tight)


def test_keep_a_tensor_where_it_can_be_followed():
    with pytest.raises(fxmeta.CaptureError, match=f"{__file__}(?s:.*)a list or a dict"):
        roomy(around(lambda m, h: Closed.apply(h, lambda: h.detach())))
    net = around(lambda m, h: Listed.apply(h, [h.detach()]))
    torch.testing.assert_close(step(roomy(net)), step(net))


def test_detach_a_buffer():
    net = around(lambda m, h: h * m.table)
    net.c.table.requires_grad_()
    with pytest.raises(fxmeta.CaptureError, match="detach it"):
        roomy(net)
    net.c.table = net.c.table.detach()
    torch.testing.assert_close(step(roomy(net)), step(net))


def test_keep_what_a_leaf_shares_in_a_buffer():
    def counts(m, h):
        m.calls += 1
        return h

    def script(plan, calls):
        net = Net(lambda net, h: net.c(h) * net.c.calls, c=Block(counts))
        net.c.calls = calls()
        model = plan(net, leaves=["c"])
        yield from (step(model) for _ in range(2))

    with pytest.raises(fxmeta.CaptureError, match="keep it in a buffer"):
        list(script(roomy, int))
    assert_as_plain(lambda plan: script(plan, lambda: nn.Buffer(torch.zeros(()))), tight)


class Appending(nn.Module):
    def forward(self, h, found):
        found.append(h.sum()) if isinstance(found, list) else None
        return h, h.sum(), h.argmax().item() if found == "number" else h.argmax()


@pytest.mark.parametrize(
    ("found", "advice"), [(list, "return what it adds"), (lambda: "number", "make them tensors")]
)
def test_have_a_leaf_return_tensors(found, advice):
    def script(plan, found):
        net = Net(lambda net, h: sum(net.c(h, found())), c=Appending())
        yield step(plan(net, leaves=["c"]))

    with pytest.raises(fxmeta.CaptureError, match=advice):
        list(script(roomy, found))
    assert_as_plain(lambda plan: script(plan, lambda: None), tight)


def test_move_a_part_of_the_outermost_forward_into_a_leaf():
    with pytest.raises(fxmeta.CaptureError, match=r"in one of leaves=\[\.\.\.\]"):
        roomy(Net(hooks_a_tensor))
    assert_as_plain(lambda plan: [step(plan(around(hooks_a_tensor), leaves=[Block]))], tight)


def test_the_line_is_the_users_even_for_a_model_of_torchs_own_layers():
    net = nn.Sequential(nn.Embedding(4, 4, max_norm=0.1))
    with pytest.raises(fxmeta.CaptureError, match=f"at {__file__}:"):
        ckptsolve.fit(net, (torch.zeros(4, dtype=torch.long),), budget="1GiB")


def test_give_a_leaf_real_values():
    def packs(m, h):
        lengths = (h[:, 0] * 0).long() + m.table[0].long()
        return nn.utils.rnn.pack_padded_sequence(h[:, None], lengths, batch_first=True).data

    with torch.device("meta"):
        net, x = around(packs), torch.empty(256, 8)
    with pytest.raises(fxmeta.CaptureError, match="give the example real values"):
        fxmeta.profile(net, (x,), leaves=["c"])
    fxmeta.capture(around(packs), (batch(),), leaves=["c"])


def test_run_a_lazy_model_once_and_wrap_one_with_a_reserved_name():
    net = Net(lambda net, h: net.graph(h), graph=nn.LazyLinear(8))
    with pytest.raises(fxmeta.CaptureError, match="Run it once"):
        roomy(net)
    net(batch())
    with pytest.raises(fxmeta.CaptureError, match="wrap the model"):
        roomy(net)
    wrapped = nn.Sequential(net)
    torch.testing.assert_close(step(roomy(wrapped)), step(wrapped))


@pytest.mark.parametrize("kernel", ["flex_attention", "flash_attention_2"])
def test_load_a_stock_model_with_sdpa(kernel):
    example = models.llama(layers=1)
    plain = copy.deepcopy(example.model)
    example.model.config._attn_implementation = kernel
    with pytest.raises(fxmeta.CaptureError, match=f"{kernel}(?s:.*)attn_implementation='sdpa'"):
        fxmeta.profile(*example)
    example.model.set_attn_implementation("sdpa")
    assert_same_step(ckptsolve.fit(*example, budget="1GiB", measure=False), plain, example)


def test_call_sdpa_in_place_of_flex_attention():
    def attending(attend):
        return around(lambda m, h: attend(*[h.view(1, 1, -1, 8)] * 3).view(-1, 8))

    with pytest.raises(fxmeta.CaptureError, match=f"{__file__}(?s:.*)scaled_dot_product_attention"):
        roomy(attending(flex_attention))
    assert_as_plain(lambda plan: [step(plan(attending(F.scaled_dot_product_attention)))], tight)
