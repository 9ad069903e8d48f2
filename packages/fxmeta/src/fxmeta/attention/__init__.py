"""Attention in tiles, which never needs a mask of all queries by all keys.

`formulas.py` keeps a mask as the arithmetic that makes it from vectors. `tiles.py` finds the
rectangles of it that a kernel can take, `kernels.py` runs one, and `tiled.py` merges their results
by their log-sum-exps. The keys may all be at hand, or pass by from other ranks.
"""

from fxmeta.attention.documents import documents_in
from fxmeta.attention.formulas import MaskFormula, as_rows, formula_of
from fxmeta.attention.kernels import MAX_FLASH_HEAD, device_kind
from fxmeta.attention.tiled import Keys, MaskedAttention, attend, by_positions, dense_tile
from fxmeta.attention.tiles import Band, Mask, Tile, TileKind, Tiler

__all__ = [
    "MAX_FLASH_HEAD",
    "Band",
    "Keys",
    "Mask",
    "MaskFormula",
    "MaskedAttention",
    "Tile",
    "TileKind",
    "Tiler",
    "as_rows",
    "attend",
    "by_positions",
    "dense_tile",
    "device_kind",
    "documents_in",
    "formula_of",
]
