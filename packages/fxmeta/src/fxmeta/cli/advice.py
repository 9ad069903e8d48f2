"""What to do about a step that doesn't fit its device.

The largest batch that fits is found by profiling others. Memory grows about in line with the batch,
so each guess interpolates between the nearest batches on either side, and a few profiles do.
"""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Callable
from typing import Any

from fxmeta.costing import Profile, printable, progress_bar
from fxmeta.hardware import DEVICE_NAMES, format_bytes

# Interpolation crawls where the curve bends, so after this many guesses the range is halved.
INTERPOLATED_GUESSES = 4
# A prediction is no finer than this share, and each further digit costs more profiles.
CLOSE_ENOUGH = 0.01
MOST_ROWS = 2**31


def largest_batch(
    peak_of: Callable[[int], int], limit: int, start: int, least: int = 1
) -> tuple[int | None, dict[int, int]]:
    """The largest batch whose peak is within `limit`, to within 1%, and the peaks found.

    It is `None` if not even the `least` fits. `start` is a batch that is thought not to.
    """
    peaks: dict[int, int] = {}
    with progress_bar("Trying smaller batches") as bar:

        def fits(rows: int) -> bool:
            if rows not in peaks:
                peaks[rows] = peak_of(rows)
                bar.update()
            return peaks[rows] <= limit

        if not fits(least):
            return None, peaks
        low, high = least, max(start, least + 1)
        while fits(high):
            if high >= MOST_ROWS:
                raise ValueError("its memory doesn't grow with batch_size")
            low, high = high, 2 * high
        while high - low > (margin := max(1, int(CLOSE_ENOUGH * low))):
            guess = low + (high - low) * (limit - peaks[low]) // (peaks[high] - peaks[low])
            if len(peaks) >= 2 + INTERPOLATED_GUESSES:
                guess = (low + high) // 2
            guess = min(max(guess, low + margin), high - margin)
            low, high = (guess, high) if fits(guess) else (low, guess)
    return low, peaks


def advice(
    profile: Profile, peak_of: Callable[[int], int], options: argparse.Namespace
) -> dict[str, Any]:
    """The batch that would fit, and what else to try, as plain data.

    Args:
        profile: Of a step that doesn't fit.
        peak_of: Gives the step's peak for another batch size.
        options: The command line's.
    """
    device, workload = profile.device, profile.to_dict()["workload"]
    limit = device.peak_within(device.usable_bytes())
    # Inputs are left out, as they shrink with the batch.
    floor = profile.resting.optimizer_peak - profile.resting.input_bytes + device.workspace_bytes
    rows = problem = None
    peaks: dict[int, int] = {}
    if floor <= limit:
        start = options.batch_size or workload["rows"]
        for least in (1, 2):  # Batch norm refuses a single row.
            try:
                (rows, peaks), problem = largest_batch(peak_of, limit, start, least), None
                break
            except Exception as error:
                problem = str(error).strip().partition("\n")[0]

    if rows:
        more = min(size for size in peaks if size > rows)
        verdict = (
            f"A batch of {rows:,} is predicted to fit, with a peak of {format_bytes(peaks[rows])}. "
            f"One of {more:,} would take {format_bytes(peaks[more])}."
        )
    elif problem:
        verdict = f"No other batch could be tried: {problem:.300}."
    elif peaks:
        least = min(peaks)
        verdict = f"No batch fits: even a batch of {least} would take {format_bytes(peaks[least])}."
    else:
        verdict = (
            f"No batch fits: weights, gradients and the optimizer alone take {format_bytes(floor)}."
        )
    return {
        "batch_size": rows,
        "peak_bytes": peaks[rows] if rows else None,
        "verdict": verdict,
        "next": _next_steps(profile, workload, options, rows, floor <= limit),
    }


def _next_steps(
    profile: Profile,
    workload: dict[str, Any],
    options: argparse.Namespace,
    rows: int | None,
    has_room: bool,
) -> list[str]:
    """Only what bears on this step. `has_room` is whether anything is left for activations."""
    is_gpu, is_wide = profile.device.kind == "cuda", "float32" in workload["weight_dtypes"][:1]
    name = profile.device.name
    cluster = name if name in DEVICE_NAMES else "CLUSTER"
    size = " ".join(["shardruntime size", *_step_words(options), "--cluster", cluster])
    steps = {
        "Keep the effective batch by accumulating gradients; --accumulate counts their memory.": (
            rows and not options.accumulate
        ),
        "Keep the batch by recomputing activations, with ckptsolve.fit.": has_room,
        "Compute in 16 bits, with --precision bf16.": (
            has_room and is_gpu and is_wide and not options.precision
        ),
        "Shorten the rows, with --length.": has_room and not rows and workload["length"],
        "Keep less optimizer state, with --optimizer adafactor.": (
            not rows and options.optimizer in ("adamw", "adam", "momentum")
        ),
        "Store weights and optimizer state in 16 bits, with --dtype bf16.": not rows and is_wide,
        f"See which counts of devices fit: {size}": True,
    }
    return [step for step, applies in steps.items() if applies]


def _step_words(options: argparse.Namespace) -> list[str]:
    """The arguments that describe this step, for another command."""
    words = [options.model]
    for name in ("batch_size", "length", "image_size", "dtype", "precision"):
        if value := getattr(options, name):
            words += [f"--{name.replace('_', '-')}", str(value)]
    words += ["--optimizer", options.optimizer] * (options.optimizer != "adamw")
    words += ["--accumulate"] * options.accumulate
    words += [word for leaf in options.leaf for word in ("--leaf", leaf)]
    return list(map(shlex.quote, words))


def advice_text(found: dict[str, Any]) -> str:
    """What `advice` gave, for a terminal."""
    lines = [found["verdict"], "To try next:", *(f"- {step}" for step in found["next"])]
    return "\n".join(map(printable, lines))
