"""Mistakes that are easy to make in these solvers, each on a chain that exposes it."""

import pytest

from ckptsolve import Action, Chain, chen, minimum_budget, pofo, replay, rotor
from fxmeta import BudgetError
from support.chains import every_schedule, forwards, transformer_chain


def best_seconds(chain, budget):
    results = (replay(chain, schedule) for schedule in every_schedule(chain))
    return min(result.seconds for result in results if result.peak_bytes <= budget)


@pytest.mark.parametrize(("forward", "backward", "least"), [(20, 0, 27), (0, 20, 28), (9, 3, 17)])
def test_forward_and_backward_scratch_are_not_confused(forward, backward, least):
    chain = Chain.from_lists(
        [1] * 4, [1] * 4, [1] * 4, [6] * 4, [0, forward, 0, 0], [0, 0, backward, 0]
    )
    assert minimum_budget(chain) == least
    for budget in range(least, 45):
        result = replay(chain, rotor(chain, budget))
        assert result.peak_bytes <= budget
        assert result.seconds == best_seconds(chain, budget)


def test_recording_again_is_charged_the_gradient_that_is_alive_then():
    chain = Chain.from_lists(
        forward_seconds=[7, 6, 7, 6, 0],
        backward_seconds=[3, 4, 4, 5, 0],
        output_bytes=[2, 2, 4, 2, 0],
        kept_bytes=[6, 5, 4, 6, 0],
        forward_scratch=[5, 10, 5, 7, 0],
        backward_scratch=[4, 4, 2, 6, 0],
        input_bytes=1,
    )
    result = replay(chain, rotor(chain, 21))
    assert result.peak_bytes <= 21
    assert result.seconds == best_seconds(chain, 21)


def test_a_remainder_of_zero_bytes_can_be_enough():
    chain = Chain.from_lists([1, 0], [1, 0], [0, 0], [3, 0], [0, 0], [0, 0], input_bytes=1)
    assert replay(chain, rotor(chain, 4)).peak_bytes == minimum_budget(chain) == 4
    # The same remainder, in a chain that has to be solved because it does not fit whole.
    chain = Chain.from_lists([1] * 3, [1] * 3, [0] * 3, [3, 3, 0], None, [0] * 3, input_bytes=1)
    assert replay(chain, rotor(chain, 4)).seconds == 7


def test_rounding_does_not_make_a_long_chain_recompute():
    count = 150
    kept = [1_000_003 + 7 * i for i in range(count)]
    chain = Chain.from_lists([1.0] * count, [2.0] * count, [11] * count, kept)
    whole = sum(kept) + 22
    for solve in (rotor, chen, lambda *args: pofo(*args, bandwidth=1e9)):
        assert len(solve(chain, whole)) == 2 * count
    assert count < forwards(rotor(chain, whole - 1)) <= count + 2


def test_pofo_refuses_a_chain_that_no_link_can_fit():
    chain = Chain.from_lists([1] * 3, [1] * 3, [1] * 3, [9, 9, 1], None, [0] * 3, input_bytes=10)
    with pytest.raises(BudgetError) as caught:
        pofo(chain, 16, bandwidth=100)
    # The caller holds the input, so offloading it would free nothing.
    assert caught.value.minimum_bytes == 10 + 1 + 9 + 1


def test_a_link_that_needs_many_stages_for_one_copy_still_drains():
    chain = Chain.from_lists([1.0] * 40, [1.0] * 40, [10] * 40, [10] * 40)
    result = replay(chain, pofo(chain, 380, bandwidth=2), bandwidth=2)
    assert (result.seconds, result.stall_seconds) == (80, 0)
    assert {copy.end - copy.start for copy in result.transfers} == {5}


def test_copies_run_beside_the_computation():
    chain = transformer_chain(20, ways=1)
    result = replay(chain, pofo(chain, 2**29, bandwidth=10e9), bandwidth=10e9)
    for action in (Action.OFFLOAD, Action.PREFETCH):
        busy = sum(copy.end - copy.start for copy in result.transfers if copy.action is action)
        assert result.stall_seconds < busy / 10
