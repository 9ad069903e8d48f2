"""A plan as plain data: its file, what it was made for, its printout and its report."""

from shardruntime.plans.decisions import (
    read_cuts,
    read_schedule,
    read_sharding,
    surviving_strategies,
    write_decisions,
    write_split_decisions,
)
from shardruntime.plans.fingerprints import content_digest, difference, fingerprint, graph_digest
from shardruntime.plans.plan import Plan
from shardruntime.plans.summary import few_words, sentence, workload_of

__all__ = [
    "Plan",
    "content_digest",
    "difference",
    "few_words",
    "fingerprint",
    "graph_digest",
    "read_cuts",
    "read_schedule",
    "read_sharding",
    "sentence",
    "surviving_strategies",
    "workload_of",
    "write_decisions",
    "write_split_decisions",
]
