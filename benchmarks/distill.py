"""DMD2 with LoRA on a diffusers model, against a plain loop written with diffusers and peft.

It first checks that both make the same updates, and then compares their time and peak memory.
"""

import copy
import statistics
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import measure
import peft
import torch
import torch.nn.functional as F
import typer
from routes import recorded_draws
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import funcgan as fg
from funcgan._engine.game import runner_of

RANK, RATE, HALF_LIFE, ADVERSARIAL_WEIGHT, GAMMA = 4, 1e-4, 100, 0.1, 1.0
CHECK_RATE, TOLERANCE = 1e-3, 0.01  # The check uses SGD, since Adam would magnify rounding near zero.


class Setup:
    """A teacher, heads for its last encoder block, and a batch."""

    def __init__(
        self, unet: Any, schedule: fg.diffusion.NoiseSchedule, batch_size: int, n_critic: int
    ) -> None:
        if schedule.prediction != "noise":
            raise typer.BadParameter("The plain loop is written for a teacher that predicts the noise.")
        self.unet, self.schedule, self.n_critic = unet.requires_grad_(False), schedule, n_critic
        self.layer = "mid_block" if unet.mid_block else f"down_blocks.{len(unet.down_blocks) - 1}"
        size = unet.config.sample_size
        self.real = torch.rand(batch_size, unet.config.in_channels, size, size) * 2 - 1
        self.heads = fg.nets.FeatureHeads([fg.nets.Features(unet, self.layer)(self.real[:1], 0)[0].shape[1:]])


class _Enough(Exception):
    """The critic needs no layer after its own."""


class Loop:
    """One base with two adapters, fused Adam, and one pass of the student in each step."""

    def __init__(self, setup: Setup, is_check: bool = False) -> None:
        self.unet, self.heads = copy.deepcopy(setup.unet), copy.deepcopy(setup.heads)
        self.real, self.n_critic, self.clip, self.steps = setup.real, setup.n_critic, setup.schedule.clip, 0
        self.layer, self.signal = (
            self.unet.get_submodule(setup.layer),
            torch.tensor(setup.schedule.alphas_cumprod),
        )
        targets = [name for name, x in self.unet.named_modules() if isinstance(x, nn.Linear | nn.Conv2d)]
        self.trained = {"critic": dict(self.heads.named_parameters())}
        config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets)
        self.adapters = peft.get_peft_model(self.unet, config, "generator")
        self.adapters.add_adapter("fake_score", config)
        for name in ("generator", "fake_score"):
            own = self.unet.named_parameters()
            self.trained[name] = {key.replace(name, "default"): x for key, x in own if f".{name}." in key}
        self.optimizers = {
            name: torch.optim.SGD(own.values(), CHECK_RATE)
            if is_check
            else torch.optim.Adam(own.values(), RATE, fused=True)
            for name, own in self.trained.items()
        }
        self.average = [x.detach().clone() for x in self.trained["generator"].values()]

    def scales(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        signal = self.signal[timesteps, None, None, None]
        return signal.sqrt(), (1 - signal).sqrt()

    def timesteps(self, uniform: Tensor) -> Tensor:
        return (((0.02 + 0.96 * uniform) * len(self.signal)).round().long() - 1).clamp_min(0)

    def noised(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        alpha, sigma = self.scales(timesteps)
        return alpha * clean + sigma * noise

    def clean(self, noisy: Tensor, timesteps: Tensor, noise: Tensor) -> Tensor:
        alpha, sigma = self.scales(timesteps)
        return (noisy - sigma * noise) / alpha

    def adapted(self, name: str, noisy: Tensor, timesteps: Tensor) -> Tensor:
        self.adapters.set_adapter(name)
        return self.unet(noisy, timesteps).sample

    def teacher(self, noisy: Tensor, timesteps: Tensor, whole: bool = False) -> list[Tensor]:
        """The critic's scores, and with `whole` the predicted noise too."""
        found = []

        def keep(layer: nn.Module, inputs: Any, output: Any) -> None:
            found.append(self.heads([output if isinstance(output, Tensor) else output[0]]))
            if not whole:
                raise _Enough
            torch.set_grad_enabled(False)

        hook = self.layer.register_forward_hook(keep)
        with hook, self.adapters.disable_adapter(), torch.enable_grad(), suppress(_Enough):
            found.append(self.unet(noisy, timesteps).sample)
        return found

    def descend(self, name: str, loss: Tensor) -> None:
        params = [param.requires_grad_() for param in self.trained[name].values()]  # peft switches them off.
        loss.backward(inputs=params)
        self.optimizers[name].step()
        self.optimizers[name].zero_grad()

    def step(self, draw: Callable[[str], Tensor] | None = None) -> None:
        """`draw(kind)` gives the next noise."""
        real = self.real
        draw = draw or (lambda kind: torch.randn_like(real) if kind == "normal" else torch.rand(len(real)))
        self.steps += 1
        is_students_turn, first = (
            self.steps % self.n_critic == 0,
            torch.full((len(real),), len(self.signal) - 1),
        )
        with torch.set_grad_enabled(is_students_turn):
            latents = draw("normal")
            fake = self.clean(latents, first, self.adapted("generator", latents, first))
            fake = fake.clamp(-self.clip, self.clip) if self.clip else fake

        t, noise = self.timesteps(draw("uniform")), draw("normal")
        predicted = self.adapted("fake_score", self.noised(fake.detach(), noise, t), t)
        self.descend("fake_score", F.mse_loss(predicted, noise))

        t = self.timesteps(draw("uniform"))
        noisy = self.noised(real, draw("normal"), t).requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
            (real_scores,) = self.teacher(noisy, t)
        (slopes,) = torch.autograd.grad(real_scores.sum(), noisy, create_graph=True)
        (fake_scores,) = self.teacher(self.noised(fake.detach(), draw("normal"), t), t)
        loss = F.softplus(-real_scores).mean() + F.softplus(fake_scores).mean()
        self.descend("critic", loss + GAMMA / 2 * slopes.square().sum() / len(real))
        if not is_students_turn:
            return

        t = self.timesteps(draw("uniform"))
        noisy = self.noised(fake, draw("normal"), t)
        scores, predicted = self.teacher(noisy, t, whole=True)
        with torch.no_grad():
            as_real = self.clean(noisy, t, predicted)
            as_fake = self.clean(noisy, t, self.adapted("fake_score", noisy, t))
            gradient = (as_fake - as_real) / (fake - as_real).abs().mean((1, 2, 3), keepdim=True)
        self.descend("generator", (gradient * fake).mean() + ADVERSARIAL_WEIGHT * F.softplus(-scores).mean())
        with torch.no_grad():
            for mean, param in zip(self.average, self.trained["generator"].values(), strict=True):
                mean.lerp_(param, 1 - 0.5 ** (1 / HALF_LIFE))


class Funcgan:
    def __init__(self, setup: Setup, compile: Any, is_check: bool = False) -> None:
        unet, optimizer = (
            copy.deepcopy(setup.unet),
            fg.optim.sgd(CHECK_RATE) if is_check else fg.optim.adam(RATE),
        )
        self.game = fg.recipes.dmd2(
            unet,
            fg.diffusion.with_lora(unet, RANK),
            fg.diffusion.with_lora(unet, RANK),
            copy.deepcopy(setup.heads),
            tuple(setup.real.shape[1:]),
            schedule=setup.schedule,
            layers=[setup.layer],
            n_critic=setup.n_critic,
            adversarial_weight=ADVERSARIAL_WEIGHT,
            gamma=GAMMA,
            generator_optimizer=optimizer,
            fake_score_optimizer=optimizer,
            critic_optimizer=optimizer,
            ema=fg.Ema(HALF_LIFE, None),
            copy=False,
            compile=compile,
        )
        self.real, self.state = setup.real, self.game.init()

    def step(self) -> None:
        self.state = self.game.step(self.state, self.real, donate=True)[0]

    def weights(self, net: str) -> dict[str, Tensor]:
        return {name.removeprefix("net."): x for name, x in self.state.params[net].items()}


def check_same(setup: Setup, steps: int) -> dict[str, float]:
    """For each net, the relative difference between the two changes of its weights. Exits if one is large."""
    ours, loop = Funcgan(setup, compile=False, is_check=True), Loop(setup, is_check=True)
    first = {
        net: {name: ours.weights(net)[name].clone() for name in own} for net, own in loop.trained.items()
    }
    for net, own in loop.trained.items():
        for name, param in own.items():
            param.data.copy_(first[net][name])
    for _ in range(steps):
        with recorded_draws() as draws:
            ours.step()
        # What precedes the first integers is the batch's check. Each phase draws the student's input again.
        starts = [index for index, x in enumerate(draws) if not x.is_floating_point()]
        repeated = {index + part for index in starts[1:] for part in (0, 1)}
        noise = [x for index, x in enumerate(draws) if index > starts[0] and index not in repeated]
        loop.step(lambda kind, noise=noise: noise.pop(0))  # type: ignore[misc]
    errors = {}
    for net, own in loop.trained.items():
        theirs = torch.cat([(x.detach() - first[net][name]).flatten() for name, x in own.items()])
        found = torch.cat([(ours.weights(net)[name] - first[net][name]).flatten() for name in own])
        errors[net] = float((found - theirs).norm() / theirs.norm())
    if not all(error < TOLERANCE for error in errors.values()):
        raise SystemExit(f"The loop does not compute what the game computes: {errors}")
    return errors


def repeated(route: Loop | Funcgan, steps: int) -> None:
    for _ in range(steps):
        route.step()


def peak(make: Callable[[], Loop | Funcgan], before: int, steps: int) -> float:
    """In MB, with the modules, over `steps` steps that follow `before` others."""

    def task() -> None:
        repeated(route := make(), before)
        with torch.autograd.profiler.record_function(measure.COUNTED):
            repeated(route, steps)

    return measure.peak_megabytes(task)


def main(
    teacher: str = "google/ddpm-cifar10-32",
    only: str | None = None,
    batch_size: int = 8,
    n_critic: int = 5,
    mode: str = "compiled",
    threads: int = 2,
    rounds: measure.Rounds = 7,
    out: Path = Path("runs/benchmarks/distill.json"),
) -> None:
    """--only takes check, time or memory, and --mode takes compiled, traced or eager."""
    modes = {"compiled": "require", "traced": "trace", "eager": False}
    if only not in (None, "check", "time", "memory") or mode not in modes:
        raise typer.BadParameter("--only takes check, time or memory, and --mode compiled, traced or eager.")
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    unet, schedule = fg.diffusion.load(teacher)
    results: dict[str, Any] = {
        **measure.machine(),
        "teacher": teacher,
        "batch_size": batch_size,
        "mode": mode,
    }
    if only in (None, "check"):
        results["differences"] = check_same(Setup(unet, schedule, min(batch_size, 2), n_critic=2), steps=4)
        print(f"Relative differences of the updates: {results['differences']}")
    setup, rows = Setup(unet, schedule, batch_size, n_critic), list[dict[str, Any]]()
    if only in (None, "time"):
        loop, ours = Loop(setup), Funcgan(setup, modes[mode])
        runner_of(ours.game).compiler.checks_again = False  # They would fall within these few rounds.
        wait = measure.seconds(lambda: ours.game.prepare(ours.state, setup.real))
        tasks = {"loop": lambda: repeated(loop, n_critic), "funcgan": lambda: repeated(ours, n_critic)}
        times = measure.interleaved(tasks, rounds=rounds)
        medians = {name: statistics.median(own) / n_critic for name, own in times.items()}
        speedup = measure.summary(times["funcgan"], times["loop"])["speedup"]
        rows += [{"measure": "Seconds a step", **medians, "ratio": 1 / speedup}]
        rows += [{"measure": "Seconds to prepare", "funcgan": wait}]
    if only in (None, "memory"):
        # With the default n_critic, no graph is checked against its loss in the third cycle.
        for title, before in (("Peak MB, first cycle", 0), ("Peak MB, third cycle", 2 * n_critic)):
            theirs = peak(lambda: Loop(setup), before, n_critic)
            own = peak(lambda: Funcgan(setup, modes[mode]), before, n_critic)
            rows += [{"measure": title, "loop": theirs, "funcgan": own, "ratio": own / theirs}]
    if rows:
        measure.print_table(rows)
    measure.save(out, results | {"rows": rows})


if __name__ == "__main__":
    typer.run(main)
