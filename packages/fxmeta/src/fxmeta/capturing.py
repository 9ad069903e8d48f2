"""Where modules that were pickled with release 0.1.0 look for `capture`."""

from fxmeta.tracing import capture

__all__ = ["capture"]
