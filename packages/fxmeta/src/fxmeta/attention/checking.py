"""Tries a GPU's kernels against plain arithmetic, once.

They are private ops of PyTorch, and a tile's result is right only if their log-sum-exps have the
layout and the base that `kernels.py` takes them to have.
"""

from __future__ import annotations

from functools import cache

import torch

from fxmeta.attention.kernels import Kernel, TileInputs
from fxmeta.attention.tiles import Tile, TileKind

LENGTH, EDGE, WINDOW = 48, 20, 9
TOLERANCE = 0.05


@cache
@torch.no_grad()
def check_kernels(
    kernels: frozenset[tuple[TileKind, type[Kernel]]],
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    value_width: int,
) -> None:
    """Raise unless each kind of tile gets the right result and gradients."""
    generator = torch.Generator(device).manual_seed(0)
    query, key, value, gradient = (
        torch.randn(2, LENGTH, heads, n, generator=generator, device=device)
        .to(dtype)
        .transpose(1, 2)
        for heads, n in ((2, width), (1, width), (1, value_width), (2, value_width))
    )
    at, plain = torch.arange(LENGTH, device=device), Kernel(width**-0.5, 0.0)
    behind, is_same = at[:, None] - at, (at[:, None] < EDGE) == (at < EDGE)
    seen = (behind >= 0) & (behind <= WINDOW) & is_same
    bias = torch.where(seen, 0, -torch.inf).to(dtype)[None, None]
    for kind, kernel in ((kind, make(plain.scale, 0.0)) for kind, make in kernels):
        tile = Tile(kind, range(LENGTH), range(LENGTH), edges=(0, EDGE, LENGTH), window=WINDOW)
        ours = theirs = TileInputs(
            tile, query, key, value, bias if kind is TileKind.DENSE else None
        )
        if kind is TileKind.DOCUMENTS:
            theirs = ours._replace(tile=tile._replace(kind=TileKind.DENSE), bias=bias)
        (result, sums, *state), wanted = kernel.forward(ours), plain.forward(theirs)
        # As if other tiles had added to the sums.
        found = result, sums, *kernel.backward(ours, gradient, result, wanted[1] + 1, state)
        wanted += plain.backward(theirs, gradient, wanted[0], wanted[1] + 1, [])
        if not all(
            (a - b).norm() <= TOLERANCE * b.norm() for a, b in zip(found, wanted, strict=True)
        ):
            raise RuntimeError(
                f"On {device}, this PyTorch's attention kernel for {kind.name.lower()} tiles gives "
                "other numbers than plain arithmetic. Please report it. To go on, call the model "
                "under sdpa_kernel(SDPBackend.MATH)."
            )
