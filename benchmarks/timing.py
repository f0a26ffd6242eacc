"""Time several variants in interleaved rounds, so that drift in the machine's speed affects all of them equally."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from statistics import median

import torch

from score.runtime import disable_malloc_trim

Workload = Callable[[], object]
"""A function to time. Its result is discarded."""


def read_clock() -> float:
    """Wait for pending GPU work, and read the performance counter.

    Returns:
        The time in seconds.
    """
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_calls(workload: Workload, num_calls: int = 1) -> float:
    """Time consecutive calls of a workload.

    Args:
        workload: The function to time.
        num_calls: The number of calls.

    Returns:
        The mean seconds per call.
    """
    start_time = read_clock()
    for _ in range(num_calls):
        workload()
    return (read_clock() - start_time) / num_calls


def time_variants(
    title: str, variants: Mapping[str, Workload], num_rounds: int, warmup_calls: int = 1, min_seconds: float = 0.5
) -> dict[str, float]:
    """Time each variant once per round, and print its median, its range and its ratio to the first variant.

    A measurement of several calls follows as many untimed calls. During those, the previous variant's DataLoader
    workers become idle, and this variant consumes its prefetched batches.

    A variant whose label starts with "ours" runs under `disable_malloc_trim`, as the package does. It always gets the
    untimed calls, to reallocate the memory that was returned to the operating system in between.

    Args:
        title: The heading to print.
        variants: The workload for each label.
        num_rounds: The number of measurements per variant.
        warmup_calls: Calls before the first round, at least 1. The last one sets the number of calls per measurement.
        min_seconds: The minimum duration of a measurement.

    Returns:
        The median seconds per call for each label.
    """
    call_counts = {}
    for label, workload in variants.items():
        for _ in range(warmup_calls):
            call_counts[label] = math.ceil(min_seconds / time_calls(workload))

    durations: dict[str, list[float]] = {label: [] for label in variants}
    for _ in range(num_rounds):
        for label, workload in variants.items():
            uses_tuned_allocator = label.startswith("ours")
            with disable_malloc_trim() if uses_tuned_allocator else nullcontext():
                if uses_tuned_allocator or call_counts[label] > 1:
                    time_calls(workload, call_counts[label])
                durations[label].append(time_calls(workload, call_counts[label]))

    medians = {label: median(values) for label, values in durations.items()}
    first_median = next(iter(medians.values()))
    print(f"\n{title}")
    for label, values in durations.items():
        range_text = f"({1000 * min(values):.1f} to {1000 * max(values):.1f})"
        print(f"  {label:<44}{1000 * medians[label]:>10.2f} ms {range_text:<24}{medians[label] / first_median:.2f}x")
    return medians
