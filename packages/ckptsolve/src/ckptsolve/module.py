"""Where modules that were pickled with release 0.1.0 look for their class."""

from fxmeta import PlannedModule

__all__ = ["PlannedModule"]
