"""What a change between steps costs, and what is said about it."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import ckptsolve
import fxmeta
from support.models import llama
from support.state import Net, batch, roomy, step, tight


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "fxmeta")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "fxmeta"]


def test_what_forward_never_reads_costs_nothing(lines):
    net = Net(lambda net, h: h * net.settings["gain"], settings={"gain": 2.0, "epoch": 0})
    model = roomy(net)
    for index in range(3):
        model.step = net.a.note = net.settings["epoch"] = index
        net.settings = dict(net.settings)
        step(model)
    assert not lines()


def test_a_number_on_a_schedule_is_planned_for_once(lines):
    net = Net(lambda net, h: h * net.gain, gain=1.0)
    model = roomy(net)
    for index in range(1, 7):
        net.gain = 1 + index / 2
        torch.testing.assert_close(step(model), step(net))
    assert lines() == ["Planning Net again: gain changed from 1.0 to 1.5"]


def test_a_counter_is_never_planned_for_again(lines):
    def middle(net, h):
        net.calls += 1
        return h / net.calls

    model = roomy(Net(middle, calls=0))
    for _ in range(4):
        step(model)
    assert model.calls == 4 and not lines()


def test_planning_again_and_again_warns(lines):
    net = Net(lambda net, h: h.roll(net.shift, 1), shift=0)
    model = roomy(net)
    with pytest.warns(UserWarning, match="keeps being planned again.*shift changed"):
        for net.shift in range(1, 6):
            torch.testing.assert_close(step(model), step(net))
    assert len(lines()) == 5


def test_a_bare_graph_follows_its_counter():
    def middle(net, h):
        net.calls += 1
        return h * net.calls

    net, plain = (Net(middle, calls=0) for _ in range(2))
    plain.load_state_dict(net.state_dict())
    graph, x = fxmeta.capture(net, (batch(),)), batch()
    for _ in range(3):
        torch.testing.assert_close(graph(x), plain(x))


def test_the_kernel_that_forward_chose_also_runs_in_recomputation():
    def middle(net, h):
        for _ in range(3):
            heads = h.view(4, 2, -1, 8)
            with sdpa_kernel(SDPBackend.MATH):
                h = F.scaled_dot_product_attention(heads, heads, heads).flatten(0, 2)
        return h

    model = tight(Net(middle))
    with torch.profiler.profile() as profile:
        step(model)
    kernels = [event.name for event in profile.events() if "::_scaled_dot_product" in event.name]
    assert set(kernels) == {"aten::_scaled_dot_product_attention_math"} and len(kernels) > 3


def test_packed_positions_are_told_once_that_the_cache_is_off(recwarn):
    example = llama(padded=False, use_cache=True)
    ids = example.kwargs["input_ids"]
    straight = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(16).repeat(4, 1)}
    model = ckptsolve.fit(example.model, kwargs=straight, budget="1GiB", measure=False)
    for positions, count in ((16, 0), (8, 1), (8, 1)):
        model(**straight | {"position_ids": straight["position_ids"] % positions})
        assert sum("use_cache=False" in str(w.message) for w in recwarn) == count
