"""What each graph pass gains: the compiled critic update with the pass left out, over that with it."""

from pathlib import Path
from typing import Annotated, Any

import measure
import torch
import typer
from routes import NEVER, Funcgan
from workloads import WORKLOADS, build

import funcgan as fg
from funcgan._compiler import passes

# In fp32, inline_convolutions takes the convolutions that the bf16 rows' passes would.
SHOWN_ON = {
    "fold_zeros": ("dcgan", "fp32"),
    "share": ("dcgan", "fp32"),
    "merge_products": ("mlp-784", "fp32"),
    "weight_gradients": ("residual", "fp32"),
    "pointwise_convolutions": ("residual", "bf16"),
    "thin_convolutions": ("dcgan", "bf16"),
    "channels_last": ("dcgan", "fp32"),
    "inline_convolutions": ("dcgan", "fp32"),
    "inline_products": ("mlp-small", "fp32"),
    "hoist": ("mlp-784", "fp32"),
}


def repeating_step(workload: str) -> measure.Task:
    """A loss and R1 that each score the real batch, as a user's own recipe would."""

    def loss(ctx: fg.Context, real: torch.Tensor) -> Any:
        score = ctx.net("critic")
        return {"critic": (-score(real)).exp().mean() + fg.penalties.r1(score, real)}

    _, critic, real = build(WORKLOADS[workload], measure.CPU)
    game = fg.Game(
        nets={"critic": critic},
        players={"critic": fg.Player("critic", fg.optim.adam(1e-4))},
        phases=[fg.Phase("critic", loss, "critic")],
        compile="require",
    )
    state = game.init()
    return lambda: game.step(state, real)


def compiled(workload: str, precision: str, repeating: bool, *without: str) -> measure.Task:
    passes.disabled.update(without)
    if repeating:
        step = repeating_step(workload)
    else:
        step = Funcgan(WORKLOADS[workload], measure.CPU, NEVER, compile="require", precision=precision).step
    step()
    passes.disabled.clear()
    return step


def main(
    only: Annotated[list[str] | None, typer.Argument(help=f"From: {', '.join(SHOWN_ON)}.")] = None,
    rounds: int = 15,
    out: Path = Path("runs/benchmarks/graph_passes.json"),
) -> None:
    if unknown := set(only or ()) - set(SHOWN_ON):
        raise typer.BadParameter(f"No pass {sorted(unknown)}. Choose from: {', '.join(SHOWN_ON)}.")
    measure.use_threads(1)
    rows = []
    for name in only or SHOWN_ON:
        case = SHOWN_ON[name]
        tasks = {"with": compiled(*case, name == "share"), "without": compiled(*case, name == "share", name)}
        times = measure.interleaved(tasks, rounds=rounds)
        rows.append({"pass": name, "on": ", ".join(case), **measure.summary(times["with"], times["without"])})
    measure.print_table(rows)
    measure.save(out, {**measure.machine(), "results": rows})


if __name__ == "__main__":
    typer.run(main)
