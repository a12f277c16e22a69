"""Memory over 10,000 steps, and the peak with micro-batches. Needs Linux, for the resident size."""

import functools
import os
from pathlib import Path

import measure
import typer
from routes import NEVER, Funcgan
from workloads import WORKLOADS


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main(out: Path = Path("runs/benchmarks/memory.json")) -> None:
    measure.use_threads(1)
    growth = []
    for compile in ("require", False):
        route, sizes = Funcgan(WORKLOADS["mlp-small"], measure.CPU, compile=compile), {}
        for step in range(1, 10_001):
            route.step()
            if step in (100, 5000, 10_000):
                sizes[f"MB at step {step}"] = f"{resident_megabytes():.1f}"
        growth.append({"route": "compiled" if compile else "eager", **sizes})
    measure.print_table(growth)

    peaks = []
    for pieces in (1, 4, 10):
        route = Funcgan(
            WORKLOADS["dcgan-batch-640"], measure.CPU, NEVER, compile="require", accumulate=pieces
        )
        route.step()
        peak = measure.peak_megabytes(functools.partial(route.from_scratch, 1))
        peaks.append({"accumulate": pieces, "peak MB, DCGAN at batch 640": peak})
    measure.print_table(peaks)
    measure.save(out, {**measure.machine(), "growth": growth, "accumulation": peaks})


if __name__ == "__main__":
    typer.run(main)
