"""The graph of the whole batch, with its rows marked and checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import fx

from fxmeta import CaptureError
from fxmeta.graph import BatchFinder, CallArguments, mark_rows_if_suited
from shardruntime.plans import Plan
from shardruntime.running import WholeBatch
from shardsolve.search import warn_of_rows


def mark_rows(graph: fx.GraphModule, finder: BatchFinder, batch: str, ranks: int) -> None:
    """Note on a graph where its rows are, and warn if local batches may not join as meant."""
    if batch == "local":
        finder.mark(graph)
        if ranks > 1:
            warn_of_rows(graph, finder.guessed)
    else:
        mark_rows_if_suited(graph, finder)


def hints_for(saved: Plan | None) -> dict[str, Any]:
    """What makes capture give the graph that a saved plan was made for."""
    if saved is None:
        return {}
    hints = {"reads_long_masks": "tiled_masks_from" in saved.decisions}
    if "values" not in saved.explanation:
        return hints | {"is_as_released": True}
    return hints if saved.explanation["values"]["unpadded"] else hints | {"switches_masks": False}


def capture_joined(
    capture: Callable[[CallArguments], fx.GraphModule],
    joined: CallArguments,
    finder: BatchFinder,
    ranks: int,
    carried: Iterable[tuple[str, str]] = (),
) -> fx.GraphModule:
    """Capture the ranks' joined batches. If only joining them makes the model fail, say so.

    `carried` has the names and places of the tensors that the last call left for this one.
    """
    try:
        return capture(joined)
    except Exception as error:
        if ranks == 1 or not _takes_one_rank(capture, joined, finder, ranks):
            raise
        for name, place in carried:
            raise CaptureError(
                f"{name} is carried from call to call by {place}. With batch='local' it has only "
                "this rank's rows, and the graph is that of the whole batch.\nTo go on, return it "
                "and pass it to the next call as an argument, or use batch='global'."
            ) from error
        dims = ", ".join(f"{name}: {dim}" for name, dim in finder.dims.items())
        kind = CaptureError if isinstance(error, CaptureError) else ValueError
        raise kind(
            f"The model takes one rank's batch, but not those of {ranks} ranks joined along their "
            f"batch dimensions ({dims}). If these are wrong, pass batch_dims, with None for an "
            f"input that has no rows. It failed with: {error}"
        ) from error


def _takes_one_rank(
    capture: Callable[[CallArguments], fx.GraphModule],
    joined: CallArguments,
    finder: BatchFinder,
    ranks: int,
) -> bool:
    try:
        whole = WholeBatch.of_example(joined, 1, finder)
        capture(whole.stand_in(whole.rows[0] // ranks, whole.shapes[0]))
    except Exception:
        return False
    return True
