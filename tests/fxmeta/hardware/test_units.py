import random

import pytest

from fxmeta import parse_bytes
from fxmeta.hardware.units import (
    format_bytes,
    format_flops,
    format_seconds,
    parse_bandwidth,
    parse_flop_rate,
    parse_seconds,
)


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (parse_bytes, ["38GiB", "38 gib", " 38\xa0GiB\n", "38 gibibytes", "38912MiB"], 38 * 2**30),
        (parse_bytes, ["38GB", "38 gb", "38e9", 38e9, "38_000 MB", ".038TB"], 38 * 10**9),
        (parse_bytes, [2**60 + 1, str(2**60 + 1)], 2**60 + 1),
        (parse_bandwidth, ["400 Gb/s", "400Gbps", "400 gbit/s", "50GB/s", "50 GBps", 5e10], 5e10),
        (parse_seconds, ["5us", "5 \N{MICRO SIGN}s", "0.005 ms", "5000ns", 5e-6], 5e-6),
        (parse_flop_rate, ["312 TFLOP/s", "312tflops", "0.312 PFLOPs/s", 312e12], 312e12),
    ],
)
def test_spellings_agree(parse, spellings, value):
    assert [parse(spelling) for spelling in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "value", "cause"),
    [
        (parse_bytes, "38G", "GB .* or GiB"),
        (parse_bytes, "38Gb", "bits"),
        (parse_bytes, "38 gigabits", "bits"),
        (parse_bytes, "1,5GB", "comma"),
        (parse_bytes, "38.5", "whole number"),
        (parse_bytes, 0.5, "less than a byte"),
        (parse_bytes, "38 GiG", "unknown unit"),
        (parse_bytes, "80%", "unknown unit"),
        (parse_bytes, "-1GB", "negative"),
        (parse_bytes, "1e999", "too large"),
        (parse_bytes, "9" * 200, "at most"),
        *[(parse_bytes, v, "not a size") for v in (True, None, "", float("nan"), float("inf"))],
        (parse_bandwidth, "50 gb/s", "ambiguous"),
        (parse_bandwidth, "400 GBPS", "ambiguous"),
        (parse_bandwidth, "50GB", "not a rate"),
        (parse_seconds, "5 m", "unknown unit"),
        (parse_flop_rate, "312T", "unknown unit"),
    ],
)
def test_refusals_give_the_cause(parse, value, cause):
    with pytest.raises(ValueError, match=cause):
        parse(value)


def test_formats():
    assert [format_bytes(n) for n in (0, 1023, 1536, 2**20 - 1, -(2**31))] == [
        *("0 B", "1023 B", "1.50 KiB", "1.00 MiB", "-2.00 GiB")
    ]
    assert [format_seconds(s) for s in (0, 0.0125, 4321)] == ["0 s", "12.5 ms", "4321 s"]
    assert format_flops(8.2e9) == "8.20 GFLOP"


def test_a_printed_size_reads_back():
    rng = random.Random(0)
    for _ in range(500):
        nbytes = int(2 ** rng.uniform(0, 50))
        assert parse_bytes(format_bytes(nbytes)) == pytest.approx(nbytes, rel=0.006)
