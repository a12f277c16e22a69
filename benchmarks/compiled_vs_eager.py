"""Times funcgan compiled, traced and eager, and a hand-written loop, interleaved in one run."""

import functools
import importlib.util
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
from routes import ByHand, Funcgan, channels_last_is_faster, check_same, flat, recorded_draws
from workloads import STANDARD, WORKLOADS, Workload

import funcgan as fg

LOOP, COMPILED, EAGER = "loop", "compiled", "eager"


def compile_time(route: Funcgan, cold: bool) -> float:
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, {"TORCHINDUCTOR_CACHE_DIR": empty} if cold else {}),
    ):
        return measure.seconds(lambda: route.game.prepare(route.state, route.real), route.device)


def run(
    workload: Workload,
    device: torch.device,
    *,
    precision: str,
    peers: bool,
    vmap: bool,
    phases: bool,
    cold: bool,
    rounds: int,
) -> dict[str, Any]:
    options: dict[str, dict[str, Any]] = {
        COMPILED: {"compile": "require"},
        "traced": {"compile": "trace"},
        EAGER: {"compile": False},
    }
    is_wgan = workload.method == "wgan_gp"
    if vmap and is_wgan:
        options["compiled, vmap penalty"] = {"compile": "require", "per_sample": True}
    if precision != "fp32":
        options[f"compiled, {precision}"] = {"compile": "require", "precision": precision}
    ours = {name: Funcgan(workload, device, **given) for name, given in options.items()}
    main = ours[COMPILED]
    compile_seconds, trace_seconds = compile_time(main, cold), compile_time(ours["traced"], False)

    steps = N_CRITIC if is_wgan else 1  # Enough to run every phase.
    ours[EAGER].from_scratch(1)  # Its first step draws noise to check the batch.
    with recorded_draws() as draws:
        ours[EAGER].update(steps)
    channels_last = channels_last_is_faster(workload, device)
    loop = functools.partial(ByHand, workload, device, channels_last)
    others: dict[str, Any] = {LOOP: loop()}
    reference = others[LOOP].update(steps, draws)
    errors = {
        name: check_same(name, route.update(steps), reference, half="precision" in options[name])
        for name, route in ours.items()
    }
    if peers:
        torch.compiler.reset()
        others["loop, torch.compile"] = loop(partly_compiled=True)
        if device.type == "cpu" and is_wgan and importlib.util.find_spec("jax"):
            from with_jax import Jax

            others["jax.jit"] = Jax(workload)
            errors["jax.jit"] = check_same("jax.jit", others["jax.jit"].update(steps, draws), reference)
    if precision != "fp32":
        others[f"loop, {precision}"] = loop(precision=precision)

    result: dict[str, Any] = {"workload": workload.title, "batch": workload.batch_size, "errors": errors}
    result |= {"channels_last": channels_last, "trace_seconds": trace_seconds}
    if workload.method == "stylegan2":
        rounds = max(2, rounds // 2)
    times = measure.interleaved(
        {name: route.cycle for name, route in (others | ours).items()}, device, rounds
    )
    result["cycle"] = {name: measure.summary(own, times[LOOP]) for name, own in times.items()}
    for name, route in (("in_products", others[LOOP]), ("eager_in_products", ours[EAGER])):
        result[name] = measure.share_in_products(route.cycle) if device.type == "cpu" else None
    if phases and workload.method != "hinge":
        result["phases"] = main.phases_beside(others[LOOP])

    saved = (result["cycle"][LOOP]["ms"] - result["cycle"][COMPILED]["ms"]) / 1e3 / main.game.cycle
    result["compile_seconds"] = compile_seconds
    result["break_even_step"] = math.ceil(compile_seconds / saved) if saved > 0 else None
    tasks: dict[str, measure.Task] = {
        name: functools.partial(route.from_scratch, steps + 1) for name, route in ours.items()
    }
    tasks[LOOP] = lambda: loop().run(steps + 1)
    if precision != "fp32":
        tasks[f"loop, {precision}"] = lambda: loop(precision=precision).run(steps + 1)
    result["peak_mb"] = {name: measure.peak_megabytes(task, device) for name, task in tasks.items()}
    result["state_mb"] = flat(main.state).numel() * 4 / 1e6
    return result


def report(results: list[dict[str, Any]]) -> None:
    print("A whole cycle: speed-up over the loop, median ± half the interquartile range")
    measure.print_table(
        [
            {"workload": result["workload"]}
            | {
                name: f"{own['ms']:.4g} ± {own['ms_spread']:.2g} ms"
                if name == LOOP
                else f"{own['speedup']:.2f} ± {own['speedup_spread']:.2f}"
                for name, own in result["cycle"].items()
            }
            for result in results
        ]
    )
    costs = (
        "workload",
        "in_products",
        "eager_in_products",
        "channels_last",
        "compile_seconds",
        "break_even_step",
        "trace_seconds",
    )
    measure.print_table([{name.replace("_", " "): result[name] for name in costs} for result in results])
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
    peers: Annotated[
        bool, typer.Option(help="Add the loop with torch.compile, and JAX if it is there.")
    ] = False,
    vmap: Annotated[bool, typer.Option(help="Time the penalty's per-sample form too.")] = False,
    phases: Annotated[bool, typer.Option(help="Time each phase apart too.")] = False,
    cold: Annotated[bool, typer.Option(help="Time compiling into an empty cache.")] = False,
    rounds: measure.Rounds = 7,
    out: Path = Path("runs/benchmarks/compiled_vs_eager.json"),
) -> None:
    """Checks that all routes compute the same update, then reports speed, compile time and memory."""
    if unknown := set(workloads or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"No workload {sorted(unknown)}. Choose from: {', '.join(WORKLOADS)}.")
    measure.use_threads(threads)
    logging.getLogger("funcgan").setLevel(logging.WARNING)
    present = ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    everything = []
    timed = functools.partial(
        run, precision=precision, peers=peers, vmap=vmap, phases=phases, cold=cold, rounds=rounds
    )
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
