"""A cached plan serves only the graph that it was made for."""

import pytest
import torch
from torch import nn

import shardruntime
from shardruntime.planner import choosing, planning


@torch.library.custom_op("plan_cache::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)


class Queued(nn.Linear):
    def __init__(self, columns=8, dtype=torch.float32, spare=1, own=False, op=abs):
        super().__init__(4, 4)
        queue = torch.ones(4, columns, dtype=dtype)
        self.queue, self.spare = queue if own else nn.Buffer(queue), nn.Buffer(torch.ones(spare))
        self.op = op

    def forward(self, x):
        return (super().forward(x) @ self.op(self.queue.float())).logsumexp(-1).mean()


@pytest.fixture
def searches(monkeypatch, tmp_path):
    """Counts the searches that these calls of `plan` take."""
    monkeypatch.setenv("FXMETA_CACHE", str(tmp_path))
    monkeypatch.setattr(planning, "registered", dict)
    monkeypatch.setattr(planning, "has_overrides", bool)
    search, made = choosing.shardings_for, []
    monkeypatch.setattr(choosing, "shardings_for", lambda *a: made.append(a) or search(*a))

    def count(model, x=None, **options):
        x, before = torch.ones(4, 4, 4) if x is None else x, len(made)
        shardruntime.plan(model, x, mesh=2, cluster="h100", strategy="data", **options)
        return len(made) - before

    return count


def test_whatever_costs_depend_on_is_in_the_key(searches):
    assert [searches(Queued()), searches(Queued())] == [1, 0]
    for change in (dict(columns=9), dict(dtype=torch.float64), dict(spare=2), dict(own=True)):
        assert searches(Queued(**change)) == 1, change
    assert searches(Queued(own=True, columns=9)) == 1
    assert searches(Queued(), torch.ones(4, 4, 4, requires_grad=True)) == 1
    assert searches(Queued(), torch.ones(4, 4, 4).transpose(0, 1)) == 1
    assert searches(Queued(), batch_dims=1) == 1


def test_a_graph_with_a_custom_op_is_planned_each_time(searches):
    assert [searches(Queued(op=double)) for _ in range(2)] == [1, 1]
