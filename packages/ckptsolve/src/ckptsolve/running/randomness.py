"""Makes a node that draws random numbers draw the same ones whenever it is run again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta.graph import default_generators


class Draws:
    """The generators' states before each random node of one call."""

    def __init__(self, device: torch.device) -> None:
        self._defaults = default_generators(device)
        self._states: dict[fx.Node, list[tuple[torch.Generator, Tensor]]] = {}

    @contextmanager
    def __call__(self, node: fx.Node) -> Iterator[None]:
        """The first time, note the states. Later, go back to them, then return to the present."""
        given: list[Any] = [
            g for g in (*node.args, *node.kwargs.values()) if isinstance(g, torch.Generator)
        ]
        now = [(generator, generator.get_state()) for generator in given or self._defaults]
        then = self._states.setdefault(node, now)
        if then is now:
            # cuDNN's recurrent layers draw from a state of their own, which is derived from the
            # generator's only after that has been set. So set it the first time too.
            _set(now)
            yield
            return
        try:
            _set(then)
            yield
        finally:
            _set(now)


def _set(states: list[tuple[torch.Generator, Tensor]]) -> None:
    for generator, state in states:
        generator.set_state(state)
