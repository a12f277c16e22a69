"""Timing, memory and reporting, shared by the benchmarks."""

import json
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

Task = Callable[[], object]
Rounds = Annotated[int, typer.Option(min=2)]  # A spread needs two.
CPU = torch.device("cpu")
COUNTED = "counted"
_PRODUCTS = re.compile(r"aten::(\w*mm_?$|\w*conv(?!ert)|_scaled_dot_product_flash)")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the memory profiler reports each start and stop.


def use_threads(count: int) -> None:
    """Pins the process too, since that is the only way to limit JAX."""
    torch.set_num_threads(count)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def seconds(task: Task, device: torch.device = CPU, calls: int = 1) -> float:
    """For one call, with the device drained on both sides."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(calls):
        task()
    return (now() - start) / calls


def interleaved(
    tasks: Mapping[str, Task], device: torch.device = CPU, rounds: int = 7
) -> dict[str, list[float]]:
    """Seconds a call in each round. The tasks take turns, so that a drift in the machine's speed hits all."""
    calls = {}
    for name, task in tasks.items():
        task()  # It may compile.
        calls[name] = max(1, int(0.08 / seconds(task, device)))
    times: dict[str, list[float]] = {name: [] for name in tasks}
    for _ in range(rounds):
        for name, task in tasks.items():
            times[name].append(seconds(task, device, calls[name]))
    return times


def summary(times: Sequence[float], baseline: Sequence[float]) -> dict[str, float]:
    """Medians. The speed-up is taken round by round, and spreads are half the interquartile range."""

    def spread(values: Sequence[float]) -> float:
        low, _, high = statistics.quantiles(values, method="inclusive")
        return (high - low) / 2

    ratios = [base / own for base, own in zip(baseline, times, strict=True)]
    return {
        "ms": 1e3 * statistics.median(times),
        "ms_spread": 1e3 * spread(times),
        "speedup": statistics.median(ratios),
        "speedup_spread": spread(ratios),
    }


def share_in_products(task: Task) -> float:
    """The share of a CPU task's time that matrix products, convolutions and fused attention take.

    Fusing the other ops cannot shorten that part. The two times come from different runs, so the share is an
    estimate.
    """
    plain = min(seconds(task) for _ in range(3))
    return min(plain, *(_seconds_in_products(task) for _ in range(3))) / plain


def _seconds_in_products(task: Task) -> float:
    with torch.autograd.profiler.profile() as profile:
        task()

    def within(event: Any) -> float:
        return event.cpu_time_total if _PRODUCTS.match(event.name) else sum(map(within, event.cpu_children))

    events: Any = profile.function_events
    return sum(within(event) for event in events if event.cpu_parent is None) / 1e6


def peak_megabytes(task: Task, device: torch.device = CPU) -> float:
    """The most that torch's allocator held at once for tensors that `task` made.

    On a CPU, a task may mark its last part, whose peak alone then counts, with `record_function(COUNTED)`.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        task()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        task()
    results: Any = profile.kineto_results
    events = results.experimental_event_tree()
    for event in events:  # The list grows until it holds the whole tree.
        events += event.children
    start = min((e.start_time_ns for e in events if e.name == COUNTED), default=0)
    sizes: dict[int, int] = {}  # By address, since the profiler also reports the freeing of older tensors.
    held = peak = 0
    for event in sorted((e for e in events if e.name == "[memory]"), key=lambda e: e.start_time_ns):
        address, size = event.extra_fields.ptr, max(event.extra_fields.alloc_size, 0)  # 0 once it is freed.
        held += size - sizes.get(address, 0)
        sizes[address] = size
        peak = max(peak, held) if event.start_time_ns >= start else held
    return peak / 1e6


def machine(device: torch.device = CPU) -> dict[str, Any]:
    name = platform.processor() or platform.machine()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif (info := Path("/proc/cpuinfo")).exists():
        names = (line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line)
        name = f"{next(names, name)}, {torch.backends.cpu.get_cpu_capability()}"
    return {"hardware": name, "threads": torch.get_num_threads(), "torch": str(torch.__version__)}


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """As Markdown."""
    columns = list(dict.fromkeys(name for row in rows for name in row))

    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return "" if value is None else str(value)
        return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"

    lines = [columns, ["---"] * len(columns), *([cell(row.get(name)) for name in columns] for row in rows)]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)


def save(path: Path, results: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
