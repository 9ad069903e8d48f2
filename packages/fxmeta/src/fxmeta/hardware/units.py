"""Read sizes, rates and durations as people type them, and print them back."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

_MAX_CHARACTERS = 100
_MAX_VALUE = Decimal("1e30")
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_QUANTITY = re.compile(
    rf"(?P<number>[+-]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][+-]?[0-9]{{1,3}})?)"
    r"\s*(?P<unit>[^\d.]*)"
)
_PER_SECOND = re.compile(r"\s*(/\s*s(ec(ond)?)?|ps|per second)$", re.IGNORECASE)
_DATA_UNIT = re.compile(r"(?P<prefix>.*?)(?P<base>bytes?|bits?|b)", re.IGNORECASE)
_FLOP_UNIT = re.compile(r"(?P<prefix>.*?)flop(s|s?\s*/\s*s(ec)?)?", re.IGNORECASE)

_DECIMAL_PREFIXES = {"": 1} | {
    spelling: 1000**power
    for power, word in enumerate(("kilo", "mega", "giga", "tera", "peta"), start=1)
    for spelling in (word, word[0])
}
_PREFIXES = _DECIMAL_PREFIXES | {
    spelling: 1024**power
    for power, word in enumerate(("kibi", "mebi", "gibi", "tebi", "pebi"), start=1)
    for spelling in (word, word[0] + "i")
}
_SECONDS = {
    spelling: Decimal(scale)
    for scale, spellings in {
        "1": ("", "s", "sec", "second", "seconds"),
        "1e-3": ("ms", "msec", "millisecond", "milliseconds"),
        "1e-6": ("us", "\N{GREEK SMALL LETTER MU}s", "usec", "microsecond", "microseconds"),
        "1e-9": ("ns", "nsec", "nanosecond", "nanoseconds"),
        "60": ("min", "minute", "minutes"),
    }.items()
    for spelling in spellings
}


def parse_bytes(size: int | float | str) -> int:
    """Read a size such as `"38GiB"`, `"38 gb"` or `38e9`.

    `GB` is a power of 1000 and `GiB` a power of 1024. A bare number is bytes.

    Raises:
        ValueError: If the size is malformed or negative, or has two readings, as `"38G"`,
            `"38Gb"` and `"1,500MB"` do.
    """
    number, unit = _split(size, "size", "38GiB")
    if not unit:
        if isinstance(size, str) and number != int(number):
            raise ValueError(f"{size!r} is not a whole number of bytes; add a unit, as in 38GiB")
        if 0 < number < 1:
            raise ValueError(f"{size!r} is less than a byte; give a size, as in 38GiB")
        return int(number)
    if unit.lower() in _PREFIXES and len(unit) == 1:
        letter = unit.upper()
        raise ValueError(
            f"{size!r} is ambiguous: write {letter}B for powers of 1000 "
            f"or {letter}iB for powers of 1024"
        )
    prefix, base = _data_unit(size, unit, "B, kB, MB, GB, TB, KiB, MiB, GiB or TiB")
    if base.lower().startswith("bit") or (base == "b" and not unit.islower()):
        raise ValueError(f"{size!r} reads as bits; sizes are in bytes, written {prefix}B")
    return int(number * _PREFIXES[prefix.lower()])


def parse_bandwidth(rate: int | float | str) -> float:
    """Read a data rate such as `"400 Gb/s"` (bits) or `"50GB/s"` (bytes), as bytes a second.

    Raises:
        ValueError: If the rate is malformed, or its case doesn't tell bits from bytes.
    """
    number, unit = _split(rate, "bandwidth", "50GB/s")
    if not unit:
        return float(number)
    amount = _PER_SECOND.sub("", unit)
    prefix, base = _data_unit(rate, amount, "GB/s or GiB/s for bytes, or Gb/s for bits")
    if amount == unit:
        raise ValueError(f"{rate!r} is a size, not a rate; write {unit}/s")
    # Lower case throughout says nothing about the B, and nor does a shouted "GBPS".
    if len(base) == 1 and prefix != "k" and (amount.islower() or unit.endswith("PS")):
        prefix = prefix.capitalize()
        raise ValueError(
            f"{rate!r} is ambiguous: write {prefix}B/s for bytes or {prefix}bit/s for bits"
        )
    in_bits = base == "b" or base.lower().startswith("bit")
    return float(number * _PREFIXES[prefix.lower()] / (8 if in_bits else 1))


def parse_seconds(duration: int | float | str) -> float:
    """Read a duration such as `"5 us"` or `"1.5ms"`, as seconds."""
    number, unit = _split(duration, "duration", "5us")
    if unit.lower() not in _SECONDS:
        raise ValueError(f"{duration!r} has the unknown unit {unit!r}; use ns, us, ms, s or min")
    return float(number * _SECONDS[unit.lower()])


def parse_flop_rate(rate: int | float | str) -> float:
    """Read a compute rate such as `"312 TFLOP/s"` or `"312 tflops"`, as FLOPs a second."""
    number, unit = _split(rate, "FLOP rate", "312 TFLOP/s")
    if not unit:
        return float(number)
    match = _FLOP_UNIT.fullmatch(unit)
    if not match or match["prefix"].lower() not in _DECIMAL_PREFIXES:
        raise ValueError(f"{rate!r} has the unknown unit {unit!r}; use GFLOP/s or TFLOP/s")
    return float(number * _DECIMAL_PREFIXES[match["prefix"].lower()])


def format_bytes(nbytes: float) -> str:
    """Write a size in binary units, as in `1.50 GiB`."""
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def format_seconds(seconds: float) -> str:
    """Write a duration, as in `12.5 ms`."""
    return _scaled(seconds * 1e9, 1000, ("ns", "us", "ms", "s")) if seconds else "0 s"


def format_flops(flops: float) -> str:
    """Write a count of floating-point operations, as in `8.20 GFLOP`."""
    return _scaled(flops, 1000, [f"{prefix}FLOP" for prefix in ("", *"kMGTPE")])


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    power = 0
    while abs(value) >= step - 0.5 and power < len(units) - 1:
        value /= step
        power += 1
    decimals = 0 if power == 0 or abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{decimals}f} {units[power]}"


def _split(value: object, noun: str, example: str) -> tuple[Decimal, str]:
    """Separate a quantity's number from its unit."""
    # NFKC turns no-break spaces, full-width digits and the micro sign into their usual forms.
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"a {noun} has at most {_MAX_CHARACTERS} characters, as in {example}")
    if isinstance(value, str) and re.search(r"\d,\d", text):
        raise ValueError(
            f"{value!r} is ambiguous: a comma can mark decimals or thousands; "
            "use a point for decimals and nothing for thousands"
        )
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f"{value!r} is not a {noun}; give a finite number, as in {example}")
    number = Decimal(match["number"])
    if number < 0:
        raise ValueError(f"{value!r} is negative, which a {noun} cannot be")
    if number > _MAX_VALUE:
        raise ValueError(f"{value!r} is too large for a {noun}")
    return number, match["unit"]


def _data_unit(value: object, unit: str, known: str) -> tuple[str, str]:
    """Separate a unit such as `GiB` into its prefix and its bits or bytes."""
    match = _DATA_UNIT.fullmatch(unit)
    if not match or match["prefix"].lower() not in _PREFIXES:
        raise ValueError(f"{value!r} has the unknown unit {unit!r}; use {known}")
    return match["prefix"], match["base"]
