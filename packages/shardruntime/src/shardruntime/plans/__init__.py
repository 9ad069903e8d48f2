"""A plan as plain data: its file, what it was made for, its printout and its report."""

from shardruntime.plans.fingerprints import difference, differs_by_device, fingerprint
from shardruntime.plans.plan import Plan

__all__ = ["Plan", "difference", "differs_by_device", "fingerprint"]
