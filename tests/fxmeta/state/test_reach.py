from functools import partial
from types import ModuleType, SimpleNamespace

import pytest
from torch import nn

from fxmeta.state import modules_reached

TEACHER, UNUSED = nn.Linear(2, 2), nn.Linear(2, 2)
models = ModuleType("models")
models.teacher, models.unused = TEACHER, UNUSED


def taught(batches):
    return list(map(lambda x: TEACHER(x), batches))  # noqa: C417


def enclosing(teacher):
    return lambda x: teacher(x)


class Base:
    def targets(self, x):
        return taught(x)


class Loss(Base):
    pass


ROOTS = {
    "global": taught,
    "imported": lambda x: models.teacher(x),
    "closure": enclosing(TEACHER),
    "default": lambda x, teacher=TEACHER: teacher(x),
    "partial": partial(max, key=TEACHER),
    "method": TEACHER.forward,
    "inherited": Loss(),
    "nested": SimpleNamespace(by_name={"a": [TEACHER]}),
}


@pytest.mark.parametrize("way", ROOTS)
def test_a_module_is_found_however_code_holds_it_and_no_other_is(way):
    assert list(modules_reached([ROOTS[way]])) == [TEACHER]


def test_what_is_skipped_is_not_entered():
    rows = [UNUSED]
    assert list(modules_reached([{"rows": rows, "teacher": TEACHER}], [rows])) == [TEACHER]
