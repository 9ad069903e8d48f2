"""Devices: their descriptions and files, units, and what this machine really has.

Nothing here knows of graphs. `devices.py` and `efficiency.py` predict a kernel's time, `machine.py`
and `allocator.py` ask the real device, and `peak.py` measures its allocations.
"""

from fxmeta.hardware.allocator import budget_within, largest_budget, release_cached
from fxmeta.hardware.descriptions import (
    Table,
    parse_count,
    parse_share,
    parse_text,
    read_description,
    suggest,
    to_toml,
)
from fxmeta.hardware.devices import DEVICE_NAMES, Device, describe_device
from fxmeta.hardware.efficiency import attention_share, product_share, strided_seconds
from fxmeta.hardware.files import read_json, write_atomically
from fxmeta.hardware.machine import available_bytes, clock, free_bytes, host_bytes, machine_name
from fxmeta.hardware.peak import Rise, measure_peak
from fxmeta.hardware.stopwatch import Stopwatch
from fxmeta.hardware.units import (
    format_bytes,
    format_flops,
    format_seconds,
    parse_bandwidth,
    parse_bytes,
    parse_seconds,
)

__all__ = [
    "DEVICE_NAMES",
    "Device",
    "Rise",
    "Stopwatch",
    "Table",
    "attention_share",
    "available_bytes",
    "budget_within",
    "clock",
    "describe_device",
    "format_bytes",
    "format_flops",
    "format_seconds",
    "free_bytes",
    "host_bytes",
    "largest_budget",
    "machine_name",
    "measure_peak",
    "parse_bandwidth",
    "parse_bytes",
    "parse_count",
    "parse_seconds",
    "parse_share",
    "parse_text",
    "product_share",
    "read_description",
    "read_json",
    "release_cached",
    "strided_seconds",
    "suggest",
    "to_toml",
    "write_atomically",
]
