"""Names the way round attention kernels that are launched from Python or compiled for each mask."""

from __future__ import annotations

import traceback

from torch import nn

from fxmeta.errors import CaptureError
from fxmeta.state import is_library

# As transformers' `attn_implementation` has them.
KERNELS = ("flex_attention", "flash_attention", "flash-attn")


def refuse_foreign_attention(model: nn.Module, error: Exception | None = None) -> None:
    """Once a trace has failed or needs a leaf: raise if such a kernel is the likely cause."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    own = [f"\n  at {x.filename}:{x.lineno}" for x in frames if not is_library(x.filename)]
    line = "".join(own[-1:])
    for path, module in model.named_modules():
        kernel = str(getattr(vars(module).get("config"), "_attn_implementation", ""))
        if any(name in kernel for name in KERNELS):
            raise CaptureError(
                f"{path or 'The model'} ({type(module).__name__}) uses {kernel}, which a graph "
                f"can't reproduce.{line}\nTo go on, load it with attn_implementation='sdpa', which "
                "also has a flash kernel."
            ) from error
    if any(x.name == "flex_attention" and is_library(x.filename) for x in frames):
        raise CaptureError(
            f"The model calls flex_attention, which a graph can't reproduce.{line}\nTo go on, call "
            "scaled_dot_product_attention, with the scores' changes as its attn_mask."
        ) from error
