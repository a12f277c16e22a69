"""How the DCGAN critic's update grows at ten times the batch, and at four times the resolution."""

import functools
from pathlib import Path

import measure
import typer
from routes import NEVER, ByHand, Funcgan, channels_last_is_faster
from workloads import WORKLOADS, Workload


def figures(workload: Workload, rounds: int) -> dict[str, object]:
    ours = Funcgan(workload, measure.CPU, NEVER, compile="require")
    loop_of = functools.partial(ByHand, workload, measure.CPU, channels_last_is_faster(workload, measure.CPU))
    times = measure.interleaved({"loop": loop_of().step, "ours": ours.step}, rounds=rounds)
    loop, compiled = (measure.summary(own, times["loop"]) for own in times.values())
    return {
        "workload": workload.title,
        "loop ms": loop["ms"],
        "compiled ms": compiled["ms"],
        "speed-up": compiled["speedup"],
        "loop MB": measure.peak_megabytes(lambda: loop_of().step()),
        "compiled MB": measure.peak_megabytes(functools.partial(ours.from_scratch, 1)),
    }


def main(rounds: measure.Rounds = 3, out: Path = Path("runs/benchmarks/scaling.json")) -> None:
    measure.use_threads(1)
    rows = [figures(WORKLOADS[name], rounds) for name in ("dcgan", "dcgan-batch-640", "dcgan-128")]
    measure.print_table(rows)
    measure.save(out, {**measure.machine(), "results": rows})


if __name__ == "__main__":
    typer.run(main)
