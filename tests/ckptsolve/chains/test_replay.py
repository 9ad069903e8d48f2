import json

import pytest

from ckptsolve import Action, Chain, Recording, Schedule, Stage, Step, pofo, replay, rotor
from support.chains import parse, transformer_chain

# Sizes are distinct powers of ten and two, so that a peak shows what went into it.
CHAIN = Chain(
    (
        Stage(1.0, 10, 1, (Recording(100, 2, 3, 2.0),), 1000, 4000),
        Stage(2.0, 20, 4, (Recording(200, 5, 6, 4.0), Recording(50, 7, 8, 5.0)), 2000, 5000),
        Stage(4.0, 40, 9, (Recording(400, 11, 12, 8.0),), 3000, 6000),
    ),
    input_bytes=10_000,
)


def test_peaks_and_times_are_those_worked_out_on_paper():
    text = "pin 0, pass 1, record 2, backward 2, record 0, record 1/1, backward 1, backward 0"
    result = replay(CHAIN, parse(text))
    assert [entry.peak_bytes - 10_000 for entry in result.steps] == [
        1000 + 10 + 1,
        2000 + 10 + 20 + 4,
        3000 + 20 + 400 + 11,
        6000 + 20 + 400 + 12,
        5000 + 100 + 2,
        5000 + 100 + 50 + 7,
        5000 + 100 + 50 + 8,
        4000 + 100 + 3,
    ]
    assert [entry.end for entry in result.steps] == [1, 3, 7, 15, 16, 18, 23, 25]
    assert (result.seconds, result.peak_bytes, result.transfers) == (25, 16_432, ())


@pytest.mark.parametrize(("bandwidth", "stall"), [(100, 0), (25, 2), (10, 8 + 2)])
def test_compute_waits_only_for_what_the_link_has_not_finished(bandwidth, stall):
    text = "record 0, offload 0, record 1, release 0, record 2, prefetch 0"
    result = replay(CHAIN, parse(text + ", backward 2, backward 1, backward 0"), bandwidth)
    assert (result.seconds, result.stall_seconds, result.offloaded_bytes) == (
        21 + stall,
        stall,
        100,
    )
    assert result.steps[4].peak_bytes == 10_000 + 3000 + 200 + 400 + 11
    assert result.steps[6].peak_bytes == 10_000 + 6000 + 100 + 200 + 400 + 12


def test_the_link_makes_one_copy_at_a_time():
    chain = Chain.from_lists([1] * 4, [1] * 4, [1] * 4, [10] * 4)
    text = (
        "record 0, offload 0, record 1, offload 1, record 2, release 0, release 1, record 3, "
        "prefetch 1, prefetch 0, backward 3, backward 2, backward 1, backward 0"
    )
    result = replay(chain, parse(text), bandwidth=2)
    spans = [(copy.start, copy.end) for copy in result.transfers]
    assert spans == [(1, 6), (6, 11), (12, 17), (17, 22)]
    assert result.seconds == 24


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("record 3", "has 3 stages"),
        ("record 1", "first sweep is at stage 0"),
        ("record 0/1", "has 1 recordings"),
        ("pass 0", "only a bare output"),
        ("record 0, pass 1", "only a bare output"),
        ("pin 0, pass 1, pin 2", "must record the last"),
        ("record 0, record 1, record 2", "ends before backward 2"),
        ("record 0, record 1, record 2, record 1", "already exists"),
        ("record 0, record 1, record 2, backward 1", "backward 2 comes first"),
        ("record 0, record 1, record 2, backward 2, record 2", "already run"),
        ("pin 0, pass 1, record 2, backward 2, record 1", "stage 0 does not exist"),
        ("pin 0, pin 1, record 2, backward 2, pin 1", "nothing will read"),
        ("record 0, offload 0, release 0", "has not read"),
        ("record 0, record 1, release 0", "is resident, not being offloaded"),
        ("record 0, offload 0, record 1, prefetch 0", "is being offloaded, not offloaded"),
        ("pin 0, offload 0, pass 1", "which is being offloaded"),
        ("record 0, record 1, offload 1, record 2, release 1, backward 2", "1 is offloaded"),
    ],
)
def test_an_illegal_schedule_is_refused_with_its_reason(text, reason):
    with pytest.raises(ValueError, match=reason):
        replay(CHAIN, parse(text), bandwidth=1)


def test_transfers_need_a_link():
    with pytest.raises(ValueError, match=r"step 1 \(offload 0\).*no link"):
        replay(CHAIN, parse("record 0, offload 0"))


def test_a_schedule_survives_json():
    schedule = pofo(transformer_chain(12), 2**28, bandwidth=3e9)
    assert Schedule.from_json(json.loads(json.dumps(schedule.to_json()))) == schedule


@pytest.mark.parametrize(
    "data",
    [
        None,
        "record",
        [["record", 0]],
        [["jump", 0, 0]],
        [["pin", -1, 0]],
        [["pin", 1.0, 0]],
        [[[]] * 3],
    ],
)
def test_other_data_is_not_a_schedule(data):
    with pytest.raises(ValueError, match="step"):
        Schedule.from_json(data)


def test_a_schedule_prints_runs_as_ranges():
    text = "pin 0, pass 1, pass 2, record 3/1, record 4/1, record 5, backward 5, backward 4"
    assert str(parse(text)) == "pin 0, pass 1..2, record 3..4/1, record 5, backward 5..4"


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Chain(()), "1 to 1000 stages"),
        (lambda: Chain(CHAIN.stages * 334), "1 to 1000 stages"),
        (lambda: Chain(CHAIN.stages, -1), "input_bytes"),
        (lambda: Recording(1.5, 0, 0, 1), "kept_bytes"),
        (lambda: Recording(2**60, 0, 0, 1), "kept_bytes"),
        (lambda: Recording(1, 0, 0, float("nan")), "backward_seconds"),
        (lambda: Stage(1, 1, 0, ()), "at least one recording"),
        (lambda: Stage(1, 5, 0, (Recording(4, 0, 0, 1),)), "includes the output"),
        (lambda: Chain.from_lists([1, 1], [1], [1, 1], [1, 1]), "backward_seconds has 1 entries"),
        (lambda: Step("record", 0), "must be an Action"),
    ],
)
def test_bad_numbers_are_refused_by_name(build, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        build()


def test_a_chain_that_costs_no_time_is_still_solved():
    chain = Chain.from_lists([0] * 6, [0] * 6, [1] * 6, [5] * 6)
    for schedule in (rotor(chain, 12), pofo(chain, 12, bandwidth=1)):
        assert replay(chain, schedule, 1).peak_bytes <= 12
        assert Action.OFFLOAD not in {step.action for step in schedule}
