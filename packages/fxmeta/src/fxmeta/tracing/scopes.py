"""The code that capture can make a leaf of by itself: a module, one of its methods, or an op."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from fxmeta import _torch
from fxmeta.graph import op_name
from fxmeta.tracing.hints import Scope


def running_scopes(paths: Mapping[nn.Module, str], module_call: CodeType) -> list[Scope]:
    """The modules and methods on the stack, the innermost first.

    Args:
        paths: The model's modules.
        module_call: The code that runs each of them, which has it as `module`.
    """
    found, frame = [], inspect.currentframe()
    while frame:
        code = frame.f_code
        if code is module_call:
            module = frame.f_locals["module"]
            found.append(Scope.of(paths[module], type(module).__name__))
        elif code.co_argcount and code.co_name != "forward" and not code.co_name.endswith("__"):
            module = frame.f_locals.get(code.co_varnames[0])
            if isinstance(module, nn.Module) and module in paths and _is_method(module, code):
                found.append(Scope.of(paths[module], type(module).__name__, code.co_name))
        frame = frame.f_back
    return found


def _is_method(module: nn.Module, code: CodeType) -> bool:
    member = inspect.getattr_static(type(module), code.co_name, None)
    is_own = type(member) is FunctionType and not hasattr(nn.Module, code.co_name)
    return is_own and inspect.unwrap(member).__code__ is code


class Method(nn.Module):
    """A module's method as a leaf. It has that module's own weights, and not its submodules'."""

    owner: nn.Module
    __name__: str

    def __init__(self, owner: nn.Module, name: str) -> None:
        super().__init__()
        vars(self).update({table: vars(owner)[table] for table in _torch.WEIGHT_TABLES})
        vars(self).update(owner=owner, __name__=name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.owner), self.__name__)(self.owner, *args, **kwargs)

    def foreign_weights(self) -> list[Tensor]:
        """Those that it could reach, and isn't lent."""
        return [
            t for child in self.owner.children() for t in (*child.parameters(), *child.buffers())
        ]


class SingleOp(nn.Module):
    """One op as a leaf."""

    def __init__(self, op: Any) -> None:
        super().__init__()
        vars(self).update(op=op, __name__=op_name(op))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)  # type: ignore[operator]
