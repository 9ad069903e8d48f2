"""Best-first branch and bound, which `solve`, `fit` and `shardruntime`'s planner all run.

Plans are the leaves of a tree of choices. Each branch bounds the time and the memory of all plans
below it, and its children are worked out only if it may still win. No part of a tree may depend on
the budget. A budget then only rules leaves out, so a larger one never gives a slower plan.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True, eq=False)
class Branch(Generic[T]):
    """The plans that share some choices; or, if it has a `plan`, that one.

    Attributes:
        seconds: No plan below it is faster.
        nbytes: No plan below it is offered for a lower peak.
        expand: Gives a branch for each option of the next choice.
        plan: The complete plan, for a leaf.
        is_timed: Whether its options were chosen by the ops' times, which measuring changes.
    """

    seconds: float = 0.0
    nbytes: int = 0
    expand: Callable[[], Iterable[Branch[T]]] = tuple
    plan: T | None = None
    is_timed: bool = False

    @cached_property
    def children(self) -> list[Branch[T]]:
        """What `expand` gives, with bounds that are at least this branch's."""
        return [child.at_least(self.seconds, self.nbytes) for child in self.expand()]

    def at_least(self, seconds: float, nbytes: int = 0) -> Branch[T]:
        """With these bounds, if they are higher. The two share the work of expanding."""
        if self.seconds >= seconds and self.nbytes >= nbytes:
            return self
        seconds, nbytes = max(self.seconds, seconds), max(self.nbytes, nbytes)
        return replace(self, seconds=seconds, nbytes=nbytes, expand=lambda: self.children)


def mapped(
    branch: Branch[T],
    seconds: Callable[[float], float],
    nbytes: Callable[[int], int],
    plan: Callable[[T], U],
) -> Branch[U]:
    """The same choices as a part of larger plans, whose time and memory grow with theirs."""
    return Branch(
        seconds(branch.seconds),
        nbytes(branch.nbytes),
        lambda: (mapped(child, seconds, nbytes, plan) for child in branch.children),
        None if branch.plan is None else plan(branch.plan),
        branch.is_timed,
    )


def continued(
    branch: Branch[T],
    seconds: Callable[[float], float],
    nbytes: Callable[[int], int],
    finish: Callable[[T], Iterable[Branch[U]]],
) -> Branch[U]:
    """The same choices with other bounds, and after each plan the choices that `finish` gives."""

    def expand() -> Iterable[Branch[U]]:
        if branch.plan is not None:
            return finish(branch.plan)
        return (continued(child, seconds, nbytes, finish) for child in branch.children)

    return Branch(seconds(branch.seconds), nbytes(branch.nbytes), expand, None, branch.is_timed)


def fastest_leaf(root: Branch[T], limit: float) -> Branch[T] | None:
    """The leaf of the fastest plan whose peak is at most `limit`, if there is one."""
    return _first_leaf(root, lambda branch: branch.seconds, lambda branch: branch.nbytes <= limit)


def fastest_plan(root: Branch[T], limit: float) -> T | None:
    """That plan."""
    leaf = fastest_leaf(root, limit)
    return None if leaf is None else leaf.plan


def smallest_leaf(root: Branch[T], measured: bool) -> Branch[T] | None:
    """The leaf of the plan with the lowest peak, if there is any.

    If times are `measured`, a second run has other ones. Only plans that it is sure to find again
    count then.
    """
    return _first_leaf(root, lambda branch: branch.nbytes, lambda b: not (measured and b.is_timed))


def smallest_plan(root: Branch[T], measured: bool) -> tuple[T, int]:
    """That plan, and a limit at which `fastest_plan` is sure to find one."""
    leaf = smallest_leaf(root, measured)
    assert leaf is not None and leaf.plan is not None
    return leaf.plan, leaf.nbytes


def _first_leaf(
    root: Branch[T], bound: Callable[[Branch[T]], float], admits: Callable[[Branch[T]], bool]
) -> Branch[T] | None:
    """Expand the branch with the lowest bound until that is a leaf, which nothing can then beat."""
    order = itertools.count()
    queue: list[tuple[float, bool, int, Branch[T]]] = []
    found = [root]
    while True:
        for branch in filter(admits, found):
            # In a tie a leaf comes first, and then the option that was listed first.
            heapq.heappush(queue, (bound(branch), branch.plan is None, next(order), branch))
        if not queue:
            return None
        branch = heapq.heappop(queue)[-1]
        if branch.plan is not None:
            return branch
        found = branch.children
