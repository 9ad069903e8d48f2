"""Every stage's order of sends, against every other's."""

from collections import defaultdict

import pytest

from shardruntime.running.one_f_one_b import Handover, Turn, most_in_flight, play, stage_order

SHAPES = [(2, 1), (2, 7), (3, 2), (4, 4), (5, 11), (64, 1), (64, 63), (64, 64), (64, 200)]


def orders_for(stages, count, trains=True):
    return [stage_order(stage, stages, count, trains) for stage in range(stages)]


def messages(stage, step):
    """A handover's, each as sender, receiver, kind and micro-batch."""
    first, second = sorted((stage, step.peer))
    found = [(first, second, "values", step.values), (second, first, "gradients", step.gradients)]
    return {message for message in found if message[-1] is not None}


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize(("stages", "count"), SHAPES)
def test_no_stage_waits_forever_if_nothing_is_buffered(stages, count, trains):
    """A message moves only while both ends have it posted, and a turn needs its input."""
    orders = [list(reversed(order)) for order in orders_for(stages, count, trains)]
    posted, moved, done = defaultdict(set), set(), set()
    is_moving = True
    while is_moving:
        is_moving = False
        for stage, order in enumerate(orders):
            while order:
                if isinstance(step := order[-1], Turn):
                    peer = stage + (1 if step.backward else -1)
                    needed = (
                        peer,
                        stage,
                        "gradients" if step.backward else "values",
                        step.micro_batch,
                    )
                    assert needed in moved or peer in (-1, stages)
                    assert not step.backward or (stage, Turn(step.micro_batch, False)) in done
                    done.add((stage, step))
                else:
                    for sender, _, kind, index in (own := messages(stage, step)):
                        assert sender != stage or (stage, Turn(index, kind == "gradients")) in done
                    for message in own:
                        posted[message].add(stage)
                    is_moving |= bool((new := {m for m in own if len(posted[m]) == 2}) - moved)
                    moved |= new
                    if not own <= moved:
                        break
                order.pop()
                is_moving = True
    assert not any(orders)
    assert len(done) == stages * count * (1 + trains)


@pytest.mark.parametrize(("stages", "count"), SHAPES)
def test_even_stages_have_the_textbook_bubble_and_memory(stages, count):
    orders = orders_for(stages, count)
    assert play(orders, [(1.0, 2.0)] * stages, [0.0] * stages)[0] == 3 * (count + stages - 1)
    for stage, order in enumerate(orders):
        waiting = most = 0
        for turn in (step for step in order if isinstance(step, Turn)):
            most = max(most, waiting := waiting + (-1 if turn.backward else 1))
        assert most == most_in_flight(stage, stages, count)


def test_the_simulation_notices_a_deadlock():
    with pytest.raises(RuntimeError, match="wait for each other"):
        play([[Handover(1, 0, None)], [Handover(0, None, 0)]], [(1, 1)] * 2, [0])
