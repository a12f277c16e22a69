"""Times funcgan compiled, funcgan eager and a hand-written loop, interleaved in one run."""

import functools
import logging
import math
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import measure
import torch
import typer
from by_hand import N_CRITIC
from routes import NEVER, ByHand, Funcgan, check_same, flat, recorded_draws
from torch.utils.flop_counter import FlopCounterMode
from workloads import STANDARD, WORKLOADS, Workload, build

import funcgan as fg

LOOP, COMPILED, EAGER = "loop", "compiled", "eager"


def useful_flops(workload: Workload) -> float:
    """Of one critic update: the fakes, and ten critic passes less two input gradients that nothing needs."""
    generator, critic, real = build(workload, measure.CPU)

    def count(net: Any, inputs: torch.Tensor) -> int:
        with FlopCounterMode(display=False) as counter:
            net(inputs)
        return counter.get_total_flops()

    latents = torch.zeros(len(real), *workload.latent_shape)
    return count(generator, latents) + 10 * count(critic, real) - 2 * count(next(critic.children()), real)


def multiply_tasks() -> dict[str, measure.Task]:
    """1024³ products by both of torch's libraries. The faster one is the machine's rate."""
    square = torch.randn(1024, 1024)
    tasks: dict[str, measure.Task] = {"blas": lambda: square @ square}
    if torch.backends.mkldnn.is_available():
        tasks["onednn"] = lambda: torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], "")  # noqa: SLF001
    return tasks


def compile_time(route: Funcgan, cold: bool) -> float:
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, {"TORCHINDUCTOR_CACHE_DIR": empty} if cold else {}),
    ):
        return measure.seconds(lambda: route.game.prepare(route.state, route.real), route.real.device)


def run(
    workload: Workload,
    device: torch.device,
    *,
    precision: str,
    peers: bool,
    vmap: bool,
    cold: bool,
    rounds: int,
) -> dict[str, Any]:
    options: dict[str, dict[str, Any]] = {COMPILED: {"compile": "require"}, EAGER: {"compile": False}}
    if vmap and not workload.style:
        options["compiled, vmap penalty"] = {"compile": "require", "per_sample": True}
    if precision != "fp32":
        options[f"compiled, {precision}"] = {"compile": "require", "precision": precision}
    ours = {name: Funcgan(workload, device, **given) for name, given in options.items()}
    main = ours[COMPILED]
    compile_seconds = compile_time(main, cold)

    steps = 1 if workload.style else N_CRITIC  # Enough to run every phase.
    ours[EAGER].from_scratch(1)  # Its first step draws noise to check the batch.
    with recorded_draws() as draws:
        ours[EAGER].update(steps)
    others: dict[str, Any] = {LOOP: ByHand(workload, device)}
    reference = others[LOOP].update(steps, draws)
    errors = {
        name: check_same(name, route.update(steps), reference, half="precision" in options[name])
        for name, route in ours.items()
    }
    if peers:
        torch.compiler.reset()
        others["loop, torch.compile"] = ByHand(workload, device, partly_compiled=True)
        if device.type == "cpu" and not workload.style:
            from with_jax import Jax

            others["jax.jit"] = Jax(workload)
            errors["jax.jit"] = check_same("jax.jit", others["jax.jit"].update(steps, draws), reference)
    if precision != "fp32":
        others[f"loop, {precision}"] = ByHand(workload, device, precision=precision)

    def summarized(times: dict[str, list[float]]) -> dict[str, Any]:
        return {name: measure.summary(own, times[LOOP]) for name, own in times.items()}

    cycles = {name: route.cycle for name, route in (others | ours).items()}
    result: dict[str, Any] = {"workload": workload.title, "batch": workload.batch_size, "errors": errors}
    if workload.style:
        result["phases"] = main.phases_beside(others[LOOP])
        result["cycle"] = summarized(measure.interleaved(cycles, device, max(3, rounds // 2)))
    else:
        result["cycle"] = summarized(measure.interleaved(cycles, device, rounds))
        alone = {name: Funcgan(workload, device, NEVER, **given) for name, given in options.items()}
        multiplies = multiply_tasks() if device.type == "cpu" else {}
        tasks = {name: route.step for name, route in (others | alone).items()}
        result["critic"] = summarized(measure.interleaved(tasks | multiplies, device, rounds))
        result["gflops"] = useful_flops(workload) / result["critic"][COMPILED]["ms"] / 1e6
        if multiplies:
            result["multiply_gflops"] = max(
                2 * 1024**3 / result["critic"].pop(name)["ms"] / 1e6 for name in multiplies
            )

    saved = (result["cycle"][LOOP]["ms"] - result["cycle"][COMPILED]["ms"]) / 1e3 / main.game.cycle
    result["compile_seconds"] = compile_seconds
    result["break_even_step"] = math.ceil(compile_seconds / saved) if saved > 0 else None
    tasks = {name: functools.partial(route.from_scratch, steps + 1) for name, route in ours.items()}
    tasks[LOOP] = lambda: ByHand(workload, device).run(steps + 1)
    if precision != "fp32":
        tasks[f"loop, {precision}"] = lambda: ByHand(workload, device, precision=precision).run(steps + 1)
    result["peak_mb"] = {name: measure.peak_megabytes(task, device) for name, task in tasks.items()}
    result["state_mb"] = flat(main.state).numel() * 4 / 1e6
    return result


def report(results: list[dict[str, Any]]) -> None:
    for part, title in (("critic", "The critic's update"), ("cycle", "A whole cycle")):
        print(f"{title}: speed-up over the loop, median ± half the interquartile range")
        measure.print_table(
            [
                {"workload": result["workload"]}
                | {
                    name: f"{own['ms']:.4g} ± {own['ms_spread']:.2g} ms"
                    if name == LOOP
                    else f"{own['speedup']:.2f} ± {own['speedup_spread']:.2f}"
                    for name, own in result[part].items()
                }
                for result in results
                if part in result
            ]
        )
    costs = ("workload", "compile_seconds", "break_even_step", "gflops", "multiply_gflops")
    measure.print_table([{name.replace("_", " "): result.get(name) for name in costs} for result in results])
    print("Peak memory, MB")
    measure.print_table(
        [{"workload": r["workload"], **r["peak_mb"], "one state": r["state_mb"]} for r in results]
    )
    for result in results:
        if "phases" in result:
            measure.print_table(result["phases"])


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help=f"From: {', '.join(WORKLOADS)}.")] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda, or all that are present.")] = "all",
    precision: Annotated[str, typer.Option(help="bf16 or fp16, timed beside fp32.")] = "fp32",
    threads: int = 1,
    peers: Annotated[bool, typer.Option(help="Add JAX, and the loop with torch.compile.")] = False,
    vmap: Annotated[bool, typer.Option(help="Time the penalty's per-sample form too.")] = True,
    cold: Annotated[bool, typer.Option(help="Time compiling into an empty cache.")] = False,
    rounds: Annotated[int, typer.Option(min=2)] = 7,
    out: Path = Path("runs/benchmarks/compiled_vs_eager.json"),
) -> None:
    """Checks that all routes compute the same update, then reports speed, compile time and memory."""
    if unknown := set(workloads or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"No workload {sorted(unknown)}. Choose from: {', '.join(WORKLOADS)}.")
    measure.use_threads(threads)
    logging.getLogger("funcgan").setLevel(logging.WARNING)
    present = ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    everything = []
    timed = functools.partial(run, precision=precision, peers=peers, vmap=vmap, cold=cold, rounds=rounds)
    for chosen in map(fg.distributed.init, present if device == "all" else [device]):
        results: list[dict[str, Any]] = []
        everything.append({**measure.machine(chosen), "cold": cold, "results": results})
        print(measure.machine(chosen))
        for name in workloads or STANDARD:
            print(f"Compiling and timing {name}", flush=True)
            results.append(timed(WORKLOADS[name], chosen))
            measure.save(out, everything)
        report(results)
    print(f"Wrote {out}")


if __name__ == "__main__":
    try:
        typer.run(main)
    except fg.errors.FuncganError as error:
        raise SystemExit(f"error: {error}") from None
