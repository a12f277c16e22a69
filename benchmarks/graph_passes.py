"""What each graph pass gains: the compiled critic update with the pass left out, over that with it."""

from pathlib import Path

import measure
import typer
from routes import NEVER, Funcgan
from workloads import WORKLOADS

from funcgan._compiler import passes

SHOWN_ON = {
    "fold_zeros": "dcgan",
    "merge_products": "mlp-784",
    "weight_gradients": "residual",
    "pointwise_convolutions": "residual",
    "thin_convolutions": "dcgan",
    "channels_last": "dcgan",
    "inline_convolutions": "dcgan",
    "inline_products": "mlp-small",
    "hoist": "mlp-784",
    "norms": "dcgan-norm",
    "share": "dcgan-norm",
}


def compiled(workload: str, *without: str) -> Funcgan:
    passes.disabled.update(without)
    route = Funcgan(WORKLOADS[workload], measure.CPU, NEVER, compile="require")
    route.step()
    passes.disabled.clear()
    return route


def main(rounds: int = 15, out: Path = Path("runs/benchmarks/graph_passes.json")) -> None:
    measure.use_threads(1)
    rows = []
    for name, workload in SHOWN_ON.items():
        tasks = {"with": compiled(workload).step, "without": compiled(workload, name).step}
        times = measure.interleaved(tasks, rounds=rounds)
        rows.append({"pass": name, "workload": workload, **measure.summary(times["with"], times["without"])})
    measure.print_table(rows)
    measure.save(out, {**measure.machine(), "results": rows})


if __name__ == "__main__":
    typer.run(main)
