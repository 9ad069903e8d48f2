"""Find the model that a command line names, with an example batch."""

from __future__ import annotations

import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxmeta.cli.huggingface import build_from_config
from fxmeta.hardware import parse_count, suggest

Example = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]
_SCRIPT = re.compile(r"(.+\.py)(?::+(.*))?")


class UntakenOptionError(ValueError):
    """The user's function doesn't take the options that it would be given."""


def is_script(spec: str) -> bool:
    """Whether a model is named as `file.py:function`."""
    return _SCRIPT.fullmatch(spec) is not None


def load_model(
    spec: str,
    *,
    batch_size: int | None = None,
    length: int | None = None,
    image_size: int | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "meta",
) -> Example:
    """Build a model and an example batch, as `(model, args, kwargs)`.

    Args:
        spec: A Hugging Face id, folder or `config.json`, of which only the config is read and no
            code is run. Or `file.py:function`, where the function returns `(model, args)`,
            `(model, kwargs)` or `(model, args, kwargs)`. Whichever of the next four arguments are
            given are passed to it by keyword.
        batch_size: Rows in the batch; 8 for a Hugging Face model.
        length: Tokens in a row; 1024, or the model's limit if that is less.
        image_size: An image's side; the config's, or 224.
        dtype: The weights' dtype; the config's, or `float32`.
        device: Where a Hugging Face model is built, with random weights.

    Raises:
        ValueError: If the model can't be found or built, with the cause in one line.
    """
    sizes = {"batch_size": batch_size, "length": length, "image_size": image_size}
    options: dict[str, Any] = {k: parse_count(v) for k, v in sizes.items() if v is not None}
    if dtype is not None:
        options["dtype"] = dtype
    if match := _SCRIPT.fullmatch(spec):
        return _call_function(Path(match[1]).expanduser(), match[2], options)
    model, batch = build_from_config(spec, device=torch.device(device), **options)
    return model, (), batch


def _call_function(path: Path, name: str | None, options: dict[str, Any]) -> Example:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if not name:
        raise ValueError(f"name the function that builds the model, as in {path}:build")
    try:
        names = _run_file(path)
    except (Exception, SystemExit) as error:
        raise ValueError(_blame(path, error)) from error
    function = names.get(name)
    if not callable(function):
        functions = [key for key, value in names.items() if inspect.isfunction(value)]
        hint = f"; {suggest(name, functions)}" if functions else ""
        raise ValueError(f"{path} has no function {name!r}{hint}")
    try:
        inspect.signature(function).bind(**options)
    except TypeError as error:
        raise UntakenOptionError(f"cannot call {path}:{name}: {error}") from None
    try:
        result = function(**options)
    except (Exception, SystemExit) as error:
        raise ValueError(_blame(path, error)) from error
    return _as_example(result, f"{path}:{name}")


def _run_file(path: Path) -> dict[str, Any]:
    """Import a script so that it finds its neighbours, and skips its `__main__` part."""
    path = path.resolve()
    spec = importlib.util.spec_from_file_location(f"_fxmeta_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    spec.loader.exec_module(module)
    return vars(module)


def _blame(path: Path, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
    where = f"{path}, line {lines[-1]}" if lines else str(path)
    cause = str(error).strip().partition("\n")[0]
    return f"{where}: {type(error).__name__}: {cause}"


def _as_example(result: object, source: str) -> Example:
    match list(result) if isinstance(result, Iterable) else None:
        case [nn.Module() as model, Mapping() as kwargs]:
            return model, (), dict(kwargs)
        case [nn.Module() as model, tuple() | list() as args]:
            return model, tuple(args), {}
        case [nn.Module() as model, tuple() | list() as args, Mapping() | None as kwargs]:
            return model, tuple(args), dict(kwargs or {})
        case [nn.Module() as model, torch.Tensor() as only]:
            return model, (only,), {}
    raise ValueError(
        f"{source} must return (model, args), (model, kwargs) or (model, args, kwargs), "
        f"but this {type(result).__name__} is none of them"
    )
