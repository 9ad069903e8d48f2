"""Keeps what a traced model logs from showing fake tensors, or showing twice."""

from __future__ import annotations

import logging
from collections.abc import Callable

from fxmeta import _torch
from fxmeta.state import running_watch
from fxmeta.tracing.tracer import Tracer


def log_handler(tracer: Tracer) -> Callable[[logging.Logger, logging.LogRecord], None]:
    """What takes the place of `Logger.handle` during a trace."""
    original = logging.Logger.handle

    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        if running_watch() is tracer.watch and not logger.name.startswith("torch."):
            if tracer.in_hook_trial:  # The hook logs when it really runs.
                return
            parts = _torch.pytree.tree_leaves((record.msg, record.args))
            if any(isinstance(part, _torch.FakeTensor) for part in parts):
                tracer.warn_of_output("logs a tensor", f"{record.pathname}:{record.lineno}")
                return
        original(logger, record)

    return handle
