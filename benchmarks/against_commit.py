"""This checkout beside another: the wait for a first step, and the time of a cycle.

Each runs in a process of its own, on its own copy of the benchmarks, and the two take turns.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import measure
import typer

WORKER = """
import sys, time, torch, routes, workloads
torch.set_num_threads(1)
route = routes.Funcgan(workloads.WORKLOADS[sys.argv[1]], torch.device("cpu"), compile="require")
route.game.prepare(route.state, route.real)
route.step()
print(flush=True)
for _ in sys.stdin:
    start, cycles = time.perf_counter(), 0
    while time.perf_counter() - start < 0.2:
        route.cycle()
        cycles += 1
    print((time.perf_counter() - start) / cycles, flush=True)
"""


@contextlib.contextmanager
def worker(checkout: Path, workload: str, cache: str | None) -> Iterator[tuple[float, Callable[[], float]]]:
    """The seconds from starting Python to the end of the first step, and a function that times a cycle."""
    env = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    if cache:
        env |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}  # Precompiled headers too.
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    start = time.perf_counter()
    command = [sys.executable, "-c", WORKER, workload]
    with subprocess.Popen(command, cwd=checkout / "benchmarks", env=env, **pipes) as process:
        ask, answer = process.stdin, process.stdout
        if ask is None or answer is None or not answer.readline():
            raise SystemExit(f"error: {workload} did not start in {checkout}.")

        def cycle() -> float:
            print(file=ask, flush=True)
            return float(answer.readline())

        yield time.perf_counter() - start, cycle


def compare(other: Path, workload: str, cold: bool, rounds: int) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        waits, cycles = {}, {}
        for name, checkout in (("other", other), ("this", Path(__file__).parents[1])):
            cache = stack.enter_context(tempfile.TemporaryDirectory()) if cold else None
            waits[f"first step, {name} s"], cycles[name] = stack.enter_context(
                worker(checkout, workload, cache)
            )
        theirs, ours = zip(*([cycle() for cycle in cycles.values()] for _ in range(rounds + 1)), strict=True)
    return {"workload": workload, **waits, **measure.summary(ours[1:], theirs[1:])}


def main(
    other: Annotated[Path, typer.Argument(help="A checkout, as from `git worktree add`.")],
    workloads: Annotated[list[str] | None, typer.Argument(help="Any that both have.")] = None,
    cold: Annotated[bool, typer.Option(help="Start from empty caches.")] = False,
    rounds: measure.Rounds = 9,
    out: Path = Path("runs/benchmarks/against_commit.json"),
) -> None:
    rows = [compare(other, workload, cold, rounds) for workload in workloads or ["dcgan"]]
    measure.print_table(rows)
    measure.save(out, {**measure.machine(), "cold": cold, "results": rows})


if __name__ == "__main__":
    typer.run(main)
