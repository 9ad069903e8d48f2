"""Measuring in little room, and measuring code that changes."""

import pytest
import torch
from torch import nn

import fxmeta
from fxmeta.costing import measuring_within, op_cost
from fxmeta.graph import cost_of
from fxmeta.hardware import Rise

MIB = 2**20


class Calling(nn.Linear):
    def __init__(self, function):
        super().__init__(32, 32)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def graph_of(function, rows):
    return fxmeta.capture(Calling(function), (torch.empty(rows, 32),))


def largest_peak(graph):
    return max(cost_of(node).forward_peak for node in graph.graph.nodes)


def custom_op(name, workspace_bytes):
    """Defines the op anew, as running a notebook's cell again does."""

    @torch.library.custom_op(f"measuring::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        workspace = torch.empty(workspace_bytes(len(x)), dtype=torch.uint8)
        return x + 0 * len(workspace)

    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, gradient: gradient)
    return op


@pytest.mark.parametrize(
    ("name", "workspace_bytes"),
    [("linear", lambda rows: 4096 * rows), ("quadratic", lambda rows: rows**2)],
)
def test_workspace_that_has_no_room_is_extrapolated_upwards(name, workspace_bytes):
    rows, room = 4096, 4 * MIB
    graph = graph_of(custom_op(name, workspace_bytes), rows)
    with measuring_within(room), Rise() as rise:
        fxmeta.annotate(graph, measure=True)
    assert rise.peak_bytes <= room
    assert workspace_bytes(rows) <= largest_peak(graph) <= 1.5 * workspace_bytes(rows)


def test_an_op_that_just_fits_is_measured_at_its_real_size():
    op = custom_op("fitting", lambda rows: MIB if rows == 4096 else 0)
    with measuring_within(3 * MIB):
        graph = fxmeta.annotate(graph_of(op, 4096), measure=True)
    assert largest_peak(graph) == pytest.approx(MIB + 4096 * 32 * 4, abs=64)


def test_a_custom_ops_cost_follows_its_code():
    for nbytes in (MIB, 3 * MIB):
        op = custom_op("changing", lambda _, nbytes=nbytes: nbytes)
        graph = fxmeta.annotate(graph_of(op, 8), measure=True)
        assert largest_peak(graph) == pytest.approx(nbytes, rel=0.01)


def test_a_custom_ops_cost_follows_what_its_code_reads():
    settings = {}
    op = custom_op("reading", lambda _: settings["bytes"])
    for settings["bytes"] in (MIB, 3 * MIB):
        graph = fxmeta.annotate(graph_of(op, 8), measure=True)
        assert largest_peak(graph) == pytest.approx(settings["bytes"], rel=0.01)


def test_an_estimate_follows_a_custom_ops_backward():
    op = custom_op("saving", lambda _: 0)
    (node,) = (n for n in graph_of(op, 8).graph.nodes if "saving" in n.name)
    for copies in (1, 3):

        def save(ctx, inputs, output, copies=copies):
            ctx.save_for_backward(output.repeat(copies, 1))

        op.register_autograd(lambda ctx, gradient: gradient, setup_context=save)
        cost, _ = op_cost(fxmeta.OpCall.of(node), fxmeta.describe_device("cpu"))
        assert cost.saved_bytes == copies * 8 * 32 * 4


def test_only_built_in_ops_go_to_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("FXMETA_CACHE", str(tmp_path))
    fxmeta.annotate(graph_of(lambda x: x, 13), measure=True)
    built_in = set(tmp_path.glob("ops/*"))
    fxmeta.annotate(graph_of(custom_op("passing", lambda _: 1), 13), measure=True)
    assert set(tmp_path.glob("ops/*")) == built_in != set()
