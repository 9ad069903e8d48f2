import itertools

import numpy as np
import pytest

from ckptsolve import Action, Chain, Recording, Stage, chen, minimum_budget, replay, rotor, tradeoff
from fxmeta import BudgetError
from support.chains import every_schedule, forwards, front, random_chain, transformer_chain


def exhaustive_front(chain):
    results = [replay(chain, schedule) for schedule in every_schedule(chain)]
    return front((result.peak_bytes, result.seconds) for result in results)


@pytest.mark.parametrize(("count", "ways"), [(1, 3), (2, 3), (3, 3), (4, 2), (5, 2), (6, 1)])
def test_rotor_equals_exhaustive_search_at_every_budget(count, ways):
    for seed in range(25):
        chain = random_chain(seed, count, ways=ways)
        best = exhaustive_front(chain)
        assert tradeoff(chain) == best
        assert minimum_budget(chain) == best[0][0]
        for budget in range(best[0][0], best[-1][0] + 2):
            result = replay(chain, rotor(chain, budget))
            assert result.peak_bytes <= budget
            assert result.seconds == min(seconds for size, seconds in best if size <= budget)


def test_real_sizes_cost_at_most_a_sliver_of_the_budget():
    for seed in range(20):
        chain = random_chain(seed, 5, ways=2, largest=10**9)
        best = exhaustive_front(chain)
        assert minimum_budget(chain) == best[0][0]
        for size, seconds in best:
            assert replay(chain, rotor(chain, size * 1005 // 1000)).seconds <= seconds


@pytest.mark.parametrize("slots", [1, 2, 7, 50])
def test_any_number_of_slots_follows_the_curve_from_the_minimum_up(slots):
    for seed in range(6):
        chain = random_chain(seed, 14, ways=2, largest=10**6)
        curve, least = tradeoff(chain, slots=slots), minimum_budget(chain)
        assert curve[0].peak_bytes == least
        assert front(curve) == curve
        for budget in np.linspace(least, curve[-1].peak_bytes, 15).astype(int):
            result = replay(chain, rotor(chain, budget, slots=slots))
            assert result.peak_bytes <= budget
            assert result.seconds == min(seconds for size, seconds in curve if size <= budget)


def test_few_slots_waste_little_on_a_long_chain():
    # With one unit for all sizes there is a level for every possible peak: the true optimum.
    count = 80
    chain = Chain.from_lists([1.0] * count, [2.0] * count, [1] * count, [9] * count)
    exact, coarse = tradeoff(chain, slots=1000), tradeoff(chain, slots=100)
    for budget, seconds in exact:
        assert min(t for size, t in coarse if size <= budget * 1.06) <= seconds * 1.005


def test_a_budget_one_byte_short_names_the_minimum():
    chain = transformer_chain(12)
    least = minimum_budget(chain)
    assert replay(chain, rotor(chain, least)).peak_bytes == least
    for budget in (least - 1, 0, -5):
        with pytest.raises(BudgetError, match=f"{least:,}") as caught:
            rotor(chain, budget)
        assert caught.value.minimum_bytes == least


def test_a_lighter_recording_is_used_before_whole_stages_are_redone():
    ways = (Recording(100, 0, 0, 2.0), Recording(40, 0, 0, 2.1))
    chain = Chain((Stage(1.0, 10, 0, ways),) * 6)
    schedule = rotor(chain, 420)
    assert forwards(schedule) == 6
    assert sorted(s.recording for s in schedule if s.action is Action.RECORD) == [0, 0, 0, 1, 1, 1]


def test_parameter_gradients_count():
    lists = [1.0] * 4, [1.0] * 4, [1] * 4, [5] * 4
    chain = Chain.from_lists(*lists, parameter_gradient_bytes=[100] * 4)
    assert minimum_budget(chain) == 400 + 5 + 1
    assert minimum_budget(Chain.from_lists(*lists)) < 20


def test_chen_fits_is_exact_about_its_minimum_and_never_beats_rotor():
    for seed, count in itertools.product(range(8), (1, 3, 10)):
        chain = random_chain(seed, count, ways=2)
        with pytest.raises(BudgetError) as caught:
            chen(chain, -1)
        least = caught.value.minimum_bytes
        with pytest.raises(BudgetError):
            chen(chain, least - 1)
        for budget in range(least, least + 40, 8):
            result = replay(chain, chen(chain, budget))
            assert result.peak_bytes <= budget
            assert result.seconds >= replay(chain, rotor(chain, budget)).seconds


def test_chen_needs_twice_the_square_root_and_one_more_forward():
    chain = Chain.from_lists([1.0] * 100, [1.0] * 100, [1] * 100, [1] * 100)
    assert forwards(chen(chain, 2 * 10 + 2)) < 200
    with pytest.raises(BudgetError):
        chen(chain, 14)


@pytest.mark.parametrize("solver", [rotor, chen])
@pytest.mark.parametrize("budget", ["1GiB", 1.5e9, None, True])
def test_a_budget_must_be_a_whole_number(solver, budget):
    with pytest.raises(TypeError, match="budget"):
        solver(transformer_chain(2), budget)


@pytest.mark.parametrize("slots", [0, -1, 2.5, 10**9])
def test_bad_slots_are_refused(slots):
    with pytest.raises(ValueError, match="slots"):
        rotor(transformer_chain(2), 10**12, slots=slots)


def test_a_table_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="100 stages allow"):
        tradeoff(transformer_chain(100), slots=100_000)
