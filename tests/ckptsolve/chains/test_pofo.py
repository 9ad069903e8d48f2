import itertools

import pytest

from ckptsolve import Action, Chain, Schedule, Step, minimum_budget, pofo, replay, rotor, tradeoff
from fxmeta import BudgetError
from support.chains import every_schedule, forwards, random_chain, transformer_chain


def with_every_offload(chain, schedule):
    """Each way to release products within the first sweep and prefetch them, in reverse, after."""
    count, steps = len(chain), schedule.steps
    stages = [i for i in range(count - 2) if steps[i + 1].action is not Action.PASS]
    choices = []
    for i in stages:
        needed = next(n for n in range(count, len(steps)) if steps[n].stage == i + 1)
        choices.append([None, *itertools.product(range(i + 2, count), range(count, needed + 1))])
    for places in itertools.product(*choices):
        keyed = [((n, 2, 0), step) for n, step in enumerate(steps)]
        for i, place in zip(stages, places, strict=True):
            if place:
                keyed.append(((i + 1, 0, 0), Step(Action.OFFLOAD, i)))
                keyed.append(((place[0], 1, i), Step(Action.RELEASE, i)))
                keyed.append(((place[1], 1, -i), Step(Action.PREFETCH, i)))
        yield Schedule(tuple(step for _, step in sorted(keyed, key=lambda pair: pair[0])))


def test_pofo_is_close_to_exhaustive_search_and_has_the_same_minimum():
    ratios = []
    for seed, bandwidth in itertools.product(range(12), (2, 16)):
        chain = random_chain(seed, 4)
        results = [
            replay(chain, schedule, bandwidth)
            for computation in every_schedule(chain)
            for schedule in with_every_offload(chain, computation)
        ]
        peaks = sorted({result.peak_bytes for result in results})
        assert minimum_budget(chain, bandwidth) == peaks[0]
        for budget in peaks:
            best = min(result.seconds for result in results if result.peak_bytes <= budget)
            found = replay(chain, pofo(chain, budget, bandwidth=bandwidth), bandwidth)
            ratios.append(found.seconds / best)
    assert min(ratios) == 1
    assert max(ratios) <= 1.05
    assert sum(ratios) / len(ratios) <= 1.002


@pytest.mark.parametrize("bandwidth", [0.125, 2, 1024])
def test_pofo_fits_from_its_minimum_up_and_is_never_slower_than_rotor(bandwidth):
    for seed, count in itertools.product(range(4), (1, 2, 3, 7, 15)):
        chain = random_chain(seed, count, ways=3)
        least = minimum_budget(chain, bandwidth)
        with pytest.raises(BudgetError) as caught:
            pofo(chain, least - 1, bandwidth=bandwidth)
        assert caught.value.minimum_bytes == least <= minimum_budget(chain)
        for budget in (least, least + 2, least + 7, least + 25):
            result = replay(chain, pofo(chain, budget, bandwidth=bandwidth), bandwidth)
            assert result.peak_bytes <= budget
            if budget >= minimum_budget(chain):
                plain = replay(chain, rotor(chain, budget)).seconds
                assert result.seconds <= plain
                assert result.seconds < plain or not result.transfers


@pytest.mark.parametrize("bandwidth", [0, 1e-3])
def test_without_a_useful_link_pofo_is_rotor(bandwidth):
    chain = transformer_chain(12)
    for budget, _ in tradeoff(chain)[::25]:
        assert pofo(chain, budget, bandwidth=bandwidth) == rotor(chain, budget)


def test_a_fast_link_replaces_recomputation_and_moves_no_more_than_it_must():
    chain, bandwidth = transformer_chain(40), 20e9
    whole = tradeoff(chain)[-1]
    budget = whole.peak_bytes // 5
    schedule = pofo(chain, budget, bandwidth=bandwidth)
    result = replay(chain, schedule, bandwidth)
    assert forwards(schedule) == 40
    assert result.seconds == pytest.approx(whole.seconds)
    largest = max(copy.bytes for copy in result.transfers)
    assert result.offloaded_bytes < whole.peak_bytes - budget + largest


def test_a_middling_link_is_shared_with_recomputation():
    chain, bandwidth = transformer_chain(40, ways=1), 3e9
    whole = tradeoff(chain)[-1]
    budget = whole.peak_bytes // 5
    schedule = pofo(chain, budget, bandwidth=bandwidth)
    result = replay(chain, schedule, bandwidth)
    assert result.transfers
    assert forwards(schedule) > 40
    plain = replay(chain, rotor(chain, budget)).seconds
    assert result.seconds - whole.seconds < 0.7 * (plain - whole.seconds)


def test_offloading_reaches_budgets_that_rotor_cannot():
    # Beside the parameter gradients there is no room to redo stage 0, so rotor must hold it.
    lists = [1.0] * 4, [2.0] * 4, [10] * 4, [10] * 4
    chain = Chain.from_lists(*lists, [70, 0, 0, 0], parameter_gradient_bytes=[0, 0, 0, 50])
    assert (minimum_budget(chain), minimum_budget(chain, 4)) == (100, 90)
    assert replay(chain, pofo(chain, 90, bandwidth=4), 4).peak_bytes == 90


def test_a_slower_link_than_promised_costs_time_and_no_memory():
    chain = transformer_chain(16)
    schedule = pofo(chain, tradeoff(chain)[-1].peak_bytes // 3, bandwidth=20e9)
    promised, slow = replay(chain, schedule, 20e9), replay(chain, schedule, 1e8)
    assert slow.peak_bytes == promised.peak_bytes
    assert slow.stall_seconds > 1 > promised.stall_seconds


def test_the_forward_pass_ends_with_no_copy_in_flight():
    chain = transformer_chain(16)
    steps = pofo(chain, tradeoff(chain)[-1].peak_bytes // 2, bandwidth=8e9).steps
    turn = next(n for n, step in enumerate(steps) if step.stage == 15)
    assert {s.action for s in steps[:turn] if s.action.is_transfer} == {
        Action.OFFLOAD,
        Action.RELEASE,
    }
    assert {s.action for s in steps[turn:] if s.action.is_transfer} == {Action.PREFETCH}


@pytest.mark.parametrize("bandwidth", [-1, float("nan"), float("inf"), 1e-300, "fast"])
def test_a_bad_bandwidth_is_refused(bandwidth):
    chain = transformer_chain(4)
    with pytest.raises((ValueError, TypeError), match="bandwidth"):
        pofo(chain, minimum_budget(chain), bandwidth=bandwidth)
