"""Makes the planner take one way for experts or attention, whatever would be fastest."""

import contextlib

import pytest

import fxmeta
from fxmeta.tracing import TILED_MASKS_FROM
from shardruntime.planner import planning
from shardsolve.search import search


def _way(choice):
    """`t+e` for `/t(1|n1)+e`."""
    return "+".join(filter(None, (getattr(choice, "factor", "R"), getattr(choice, "partner", ""))))


@contextlib.contextmanager
def forced(experts=(), attention=(), masks_from=None):
    """A way for each axis: `t`, `t+e`, `e` or `h` for experts, and `q`, `q+k`, `h` or `g`."""
    allowed = search.allowed_options

    def narrowed(decisions, sites, strategy, preferred):
        wanted = {}
        for node, options in decisions.nodes.items():
            if pairing := getattr(sites[node].factors, "pairing", None):
                ways = tuple(experts if pairing.is_partner_free else attention)
                found = (s.choices for s in options.strategies if (*map(_way, s.choices),) == ways)
                wanted[node.name] = list(map(str, next(found, ())))
        return allowed(decisions, sites, strategy, wanted)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "allowed_options", narrowed)
        patch.setattr(planning, "_cache_key", lambda *_: None)
        if masks_from:
            patch.setitem(TILED_MASKS_FROM, "cpu", masks_from)
        yield


def least_budget(plan):
    """The refusal isn't kept, as its traceback holds tensors."""
    try:
        plan(budget=1)
    except fxmeta.BudgetError as refusal:
        return refusal.minimum_bytes
    raise AssertionError("one byte was enough")
