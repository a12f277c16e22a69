"""Times 32 of the smallest MLP GANs as one sweep, beside the hand-written loop run 32 times."""

from pathlib import Path

import measure
import typer
from routes import ByHand, Funcgan
from workloads import WORKLOADS

import funcgan as fg


def main(
    members: int = 32, device: str = "cpu", threads: int = 1, out: Path = Path("runs/benchmarks/sweep.json")
) -> None:
    measure.use_threads(threads)
    workload, chosen = WORKLOADS["mlp-small"], fg.distributed.init(device)
    loops = [ByHand(workload, chosen) for _ in range(members)]
    solo = Funcgan(workload, chosen, compile="require")
    sweep = fg.Sweep(solo.game)
    states = sweep.init([solo.game.init(seed) for seed in range(members)])

    def swept() -> None:
        nonlocal states
        for _ in range(solo.game.cycle):
            states, _info = sweep.step(states, solo.real)

    def one_by_one() -> None:
        for _ in range(members):
            solo.cycle()

    def by_hand() -> None:
        for loop in loops:
            loop.cycle()

    swept()
    solo.cycle()
    fg.testing.assert_trees_close(sweep.member(states, 0).params, solo.state.params, rtol=1e-3, atol=1e-5)
    times = measure.interleaved(
        {"loop": by_hand, "compiled, one by one": one_by_one, "sweep": swept}, chosen, 15
    )
    rows = [{"route": name, **measure.summary(own, times["loop"])} for name, own in times.items()]
    measure.print_table(rows)
    measure.save(out, {**measure.machine(chosen), "members": members, "results": rows})


if __name__ == "__main__":
    typer.run(main)
