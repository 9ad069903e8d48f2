"""What holds of the code as a whole, beside the import contracts in `.importlinter`."""

import ast
import dataclasses
import inspect
import re
import typing
from collections import Counter
from pathlib import Path

import pytest

import ckptsolve
import fxmeta
import shardruntime
import shardsolve

PACKAGES = {package.__name__: package for package in (fxmeta, ckptsolve, shardsolve, shardruntime)}
SOURCES = sorted(path for p in PACKAGES.values() for path in Path(p.__path__[0]).rglob("*.py"))
RELEASED = {
    "fxmeta": "profile Profile measure_peak BudgetError CaptureError capture fuse_activations "
    "annotate timeline Timeline TensorSpec Cost describe_device Device register_cost parse_bytes",
    "ckptsolve": "fit Plan chunk_loss compile_stages linearize solve Chain Stage Recording rotor "
    "pofo chen tradeoff minimum_budget Schedule Step Action replay Replay",
    "shardsolve": "solve Sharding describe_cluster Cluster Link register_rule Operation check_rule",
    "shardruntime": "parallelize plan Plan calibrate apply_sharding annotate_communication "
    "plan_overlap Overlap prepare assemble",
}
EXPORTED = [getattr(package, name) for package in PACKAGES.values() for name in package.__all__]


@pytest.mark.parametrize("package", RELEASED)
def test_released_names_stay_exported(package):
    assert set(RELEASED[package].split()) <= set(PACKAGES[package].__all__)


def handed_over(thing):
    """The annotations of a function, or of a class's methods and documented attributes."""
    if inspect.isfunction(inspect.unwrap(thing)):
        yield from typing.get_type_hints(inspect.unwrap(thing)).values()
    elif inspect.isclass(thing):
        if dataclasses.is_dataclass(thing) or issubclass(thing, tuple):
            for name, hint in typing.get_type_hints(thing).items():
                if re.search(rf"^ +{name}:", thing.__doc__, re.MULTILINE):
                    yield hint
        for name, member in vars(thing).items():
            for attribute in ("fget", "func", "__func__"):
                member = getattr(member, attribute, member)
            if not name.startswith("_") and inspect.isfunction(member):
                yield from handed_over(member)


def own_classes(hint):
    if isinstance(hint, list):
        return [found for part in hint for found in own_classes(part)]
    origin = typing.get_origin(hint) or hint
    is_own = inspect.isclass(origin) and origin.__module__.partition(".")[0] in PACKAGES
    return ([origin] if is_own else []) + own_classes(list(typing.get_args(hint)))


def test_every_type_that_users_are_handed_is_exported_and_documented():
    hidden = {
        f"{thing.__name__} -> {found.__name__}"
        for thing in EXPORTED
        for found in own_classes(list(handed_over(thing)))
        if not any(found is other for other in EXPORTED)
    }
    assert not hidden, "\n".join(sorted(hidden))
    for thing in filter(inspect.isclass, EXPORTED):
        assert not thing.__doc__.startswith(f"{thing.__name__}("), thing


def test_a_type_name_has_one_meaning():
    names = Counter(
        name.lstrip("_")
        for path in SOURCES
        for name in re.findall(r"^(?:class |(?=\w+ = ))(_?[A-Z]+[a-z]\w*)", path.read_text(), re.M)
    )
    # Both `ckptsolve.Plan` and `shardruntime.Plan` are released.
    assert [name for name, count in names.items() if count > 1] == ["Plan"]


def test_meta_is_only_used_through_its_typed_keys():
    users = {
        path.name
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "meta"
    }
    assert users == {"meta.py"}
