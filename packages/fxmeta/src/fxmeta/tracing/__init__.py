"""From an unchanged model to a graph.

`trace.py` lends the model (`sandbox.py`) to a dispatch mode (`tracer.py`), which records pure ops
(`recorder.py`), and `findings.py` sums up what forward did in Python. `capturing.py` traces again
once it is known which hooks only look (`hooks.py`) and which numbers change (`scheduling.py`).

Where forward looks at values, `reading.py` answers from the example's (`evaluation.py`) or asks for
a leaf (`scopes.py`), `bounding.py` spells out the ops whose sizes vary, and `guarding.py` has the
graph check it all. The other modules handle one kind of op each, or tidy the graph.
"""

from fxmeta.tracing.activations import fuse_activations
from fxmeta.tracing.capturing import capture
from fxmeta.tracing.expert_blocks import fuse_experts
from fxmeta.tracing.hints import Scope, hinting
from fxmeta.tracing.lending import LeafMemory
from fxmeta.tracing.long_masks import TILED_MASKS_FROM, tile_masks
from fxmeta.tracing.opaque import Opaque
from fxmeta.tracing.precision import PRECISIONS, Precision, parse_precision
from fxmeta.tracing.repeats import RepeatingMode
from fxmeta.tracing.sandbox import Leaves
from fxmeta.tracing.symbols import with_symbols

__all__ = [
    "PRECISIONS",
    "TILED_MASKS_FROM",
    "LeafMemory",
    "Leaves",
    "Opaque",
    "Precision",
    "RepeatingMode",
    "Scope",
    "capture",
    "fuse_activations",
    "fuse_experts",
    "hinting",
    "parse_precision",
    "tile_masks",
    "with_symbols",
]
