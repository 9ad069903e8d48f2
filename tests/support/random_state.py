"""Random models with Python state, which forward, hooks and the script all read and write."""

import collections
import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from support.state import Net, batch, step


class Slotted:
    __slots__ = ("value",)


def _in_attribute(value, owner):
    owner.value = value

    def put(new):
        owner.value = new

    return lambda: owner.value, put


def _in_item(value, owner, key):
    def put(new):
        owner[key] = new

    put(value)
    return lambda: owner[key], put


def _in_closure(value):
    def put(new):
        nonlocal value
        value = new

    return lambda: value, put


def _in_global(value):
    scope = {"value": value}
    exec("def get(): return value\ndef put(new):\n global value\n value = new", scope)
    return scope["get"], scope["put"]


def _in_fresh_dict(value):
    root = SimpleNamespace(table={"value": value})
    return lambda: root.table.get("value"), lambda new: setattr(root, "table", {"value": new})


def _by_name(value):
    owner, name = nn.Module(), "".join(["va", "lue"])
    setattr(owner, name, value)
    return lambda: getattr(owner, name), lambda new: setattr(owner, name, new)


PLACES = (
    lambda value: _in_attribute(value, SimpleNamespace()),
    lambda value: _in_attribute(value, Slotted()),
    lambda value: _in_attribute(value, type("Settings", (), {})),
    lambda value: _in_attribute(value, type("Settings", (), {})()),
    lambda value: _in_attribute(value, lambda: None),
    lambda value: _in_item(value, {}, "key"),
    lambda value: _in_item(value, collections.OrderedDict(other=1), ("a", 1)),
    lambda value: _in_item(value, collections.UserDict(), "key"),
    lambda value: _in_item(value, [0, 0], 1),
    lambda value: _in_item(value, collections.deque([0]), 0),
    _in_closure,
    _in_global,
    _in_fresh_dict,
    _by_name,
)
VALUES = (
    lambda draw: draw.uniform(0.5, 1.5),
    lambda draw: draw.uniform(0.5, 1.5),
    lambda draw: draw.randrange(3),
    lambda draw: np.float32(draw.uniform(0.5, 1.5)),
    lambda draw: draw.random() < 0.5,
    lambda draw: None,
    lambda draw: draw.choice([torch.cos, torch.sigmoid, lambda h: h / 2]),
    lambda draw: torch.full((8,), draw.uniform(0.5, 1.5)),
)


def _apply(h, value):
    if value is None or value is False:
        return h
    if callable(value):
        return value(h)
    return h * value if isinstance(value, torch.Tensor) or value < 1.2 else h + value


def _count(h, get, put):
    if type(value := get()) in (int, float):
        put(value + 1)
    return h


ACTIONS = (
    lambda h, get, put: _apply(h, get()),
    lambda h, get, put: _apply(h, get()),
    lambda h, get, put: _apply(h, get()),
    _count,
    lambda h, get, put: put(h.detach().mean(0)) or h,
    lambda h, get, put: put(1) or h,
    lambda h, get, put: put(h.shape[0] / 256) or h,
)


def random_script(seed):
    def script(plan):
        draw = random.Random(seed)
        places = [draw.choice(PLACES)(draw.choice(VALUES)(draw)) for _ in range(4)]

        def program(length):
            actions = [(draw.choice(ACTIONS), *draw.choice(places)) for _ in range(length)]

            def run(h):
                for action, get, put in actions:
                    h = action(h, get, put)
                return h

            return run

        def add_hook():
            run, layer = program(1), draw.choice([net.a, net.b])
            hooks = (
                lambda module, args, out: run(out),
                lambda module, args, out: log.append(run(out).mean()),
                lambda module, args, out: log.append(out.sum().item()),
            )
            handles.append(layer.register_forward_hook(draw.choice(hooks)))

        forward, log, handles = program(4), [], []
        net = Net(lambda net, h: forward(h))
        add_hook()
        model = plan(net, budget="1GiB")
        for _ in range(6):
            yield [None if callable(get()) else get() for get, _ in places], log
            yield step(model, batch(draw.choice([256, 256, 6])))
            change = draw.random()
            if change < 0.7:
                draw.choice(places)[1](draw.choice(VALUES)(draw))
            elif change < 0.8:
                add_hook()
            elif change < 0.9:
                draw.choice(handles).remove()

    return script
