"""Distils a diffusion model into a generator of one to four steps, by DMD2 or LADD.

With no --teacher, it first trains a small flow-matching model on the data, and keeps that in RUN/teacher.
"""

import copy
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import nn
from typer import Option

import funcgan as fg
from funcgan.errors import InputError

FLOW = fg.diffusion.NoiseSchedule(clip=1.0)


class Defaults(NamedTuple):
    lr: float
    head_lr: float
    adversarial_weight: float
    n_critic: int
    levels: tuple[float, float]


SMALL, PRETRAINED, ADAPTERS = (
    # A higher rate saturates the student more often. The teacher's score is poor at lower noise.
    Defaults(3e-4, 2e-3, 2.0, 1, (0.5, 0.98)),
    Defaults(1e-5, 1e-4, 1e-3, 5, (0.02, 0.98)),
    Defaults(1e-4, 1e-4, 1e-3, 5, (0.02, 0.98)),
)


def absolute(teacher: str | None) -> str | None:
    """The run must find a folder again from any working directory."""
    path = Path(teacher or "").expanduser()
    return str(path.resolve()) if teacher and path.is_dir() else teacher


def small_teacher(
    run: fg.cli.Run, batches: fg.data.Batches, net: fg.nets.Denoiser, steps: int, earlier_run: str | None
) -> Any:
    rate = fg.schedules.warmup(fg.schedules.linear(6e-3, 5e-5, steps), 200)
    options = run.game_options
    options.pop("freeze", None)  # Its patterns name the nets of the distillation.
    game = fg.recipes.flow_matching(
        net.to(run.device),
        net.shape,
        schedule=FLOW,
        levels=fg.diffusion.logit_normal(0.5),  # A picture's outline is decided at high noise.
        classes=net.classes,
        generator_optimizer=fg.optim.adam(rate, (0.9, 0.99)),
        ema=fg.Ema(),
        **options,
    )
    if earlier_run:
        state = fg.load_checkpoint(Path(earlier_run, "teacher"), game.init())
    else:
        state = run.fit(game, batches, steps=steps, stage="teacher")
    return game.module(state, "generator", ema=True).net


def check_classes(unet: Any, classes: int, is_guided: bool) -> None:
    known = unet.config.num_class_embeds or 0
    if bool(known) != bool(classes):
        fix = "Add --conditional, with labelled data" if known else "Leave out --conditional"
        raise InputError(f"The teacher takes {known or 'no'} classes. {fix}.")
    if classes + is_guided > known:
        more = ", and guidance needs one more, which stands for no class" * is_guided
        raise InputError(f"The teacher takes {known} classes, but the data has {classes}{more}.")


def feature_layers(net: Any, method: str) -> list[str]:
    if isinstance(net, fg.nets.Denoiser):
        return list(net.feature_layers)
    encoder = [f"down_blocks.{index}" for index in range(len(net.down_blocks))]
    encoder += ["mid_block"] * (net.mid_block is not None)
    return encoder if method == "ladd" else encoder[-1:]


@fg.cli.command(data="digits", steps=3000, batch_size=32, save_every=2000)
def main(
    run: fg.cli.Run,
    teacher: Annotated[
        str | None,
        Option(
            callback=absolute, help="A diffusers model's name or folder, or a run that trained a teacher."
        ),
    ] = None,
    method: Literal["dmd2", "ladd"] = "dmd2",
    lora: Annotated[int, Option(min=0, help="Train adapters of this rank. With 0, train full copies.")] = 0,
    student_steps: Annotated[int, Option(min=1, max=4, help="The steps in which the student samples.")] = 1,
    first_level: Annotated[float, Option(help="The noise level of the student's first step.")] = 1.0,
    levels: Annotated[
        tuple[float, float] | None, Option(help="The range of noise levels at which samples are compared.")
    ] = None,
    r1: Annotated[Literal["exact", "approximate", "none"], Option(help="The heads' penalty.")] = "exact",
    gamma: Annotated[float, Option(help="Twice the penalty's weight.")] = 0.02,
    conditional: Annotated[bool, Option(help="Give the nets the data's labels.")] = False,
    guidance: Annotated[float | None, Option(help="For dmd2, the scale of the teacher's guidance.")] = None,
    lr: Annotated[float | None, Option(help="Adam's rate. The default depends on the teacher.")] = None,
    adversarial_weight: Annotated[
        float | None, Option(help="For dmd2. The default depends likewise.")
    ] = None,
    n_critic: Annotated[
        int | None, Option(min=1, help="For dmd2, the steps for each of the student's.")
    ] = None,
    layer: Annotated[list[str] | None, Option(help="A layer of the teacher to put a head on.")] = None,
    checkpointing: Annotated[
        bool, Option(help="Recompute a diffusers net's blocks, to save memory.")
    ] = False,
    pretrain_steps: Annotated[
        int, Option(min=1, help="With no --teacher, the steps to train one for.")
    ] = 15000,
    width: Annotated[int, Option(min=1, help="The width of that teacher.")] = 48,
) -> None:
    data = run.load()
    if len(data.shape) != 3:
        raise InputError("This script distils models of pictures, but the data is a table. Use tabular.")
    if method == "ladd" and (guidance, adversarial_weight, n_critic) != (None, None, None):
        raise InputError("--guidance, --adversarial-weight and --n-critic are for --method dmd2.")
    if guidance is not None and not conditional:
        raise InputError("--guidance needs a teacher that takes classes. Add --conditional.")
    if not 0 < first_level <= 1 or (levels and not 0 <= levels[0] <= levels[1] <= 1):
        raise InputError("Noise levels run from 0 to 1. Correct --first-level or --levels LOW HIGH.")
    batches = fg.data.Batches(data, run.batch_size, seed=run.seed, labels=conditional)
    classes, options = len(data.classes) if conditional else 0, dict[str, Any](run.game_options)

    if teacher is None or Path(teacher, "teacher").is_dir():
        if checkpointing:
            raise InputError("--checkpointing is for a diffusers teacher. Leave it out.")
        net = fg.nets.Denoiser(data.shape, width=width, classes=classes)
        if lora or layer:  # A missing library or layer should not wait for the teacher's training.
            fg.nets.Features(
                fg.diffusion.with_lora(copy.deepcopy(net), lora) if lora else net, layer or "gather"
            )
        net, schedule, defaults = small_teacher(run, batches, net, pretrain_steps, teacher), FLOW, SMALL
    else:
        net, schedule = fg.diffusion.load(teacher, data.shape)
        check_classes(net, classes, guidance is not None)
        if checkpointing:
            net.enable_gradient_checkpointing()
        # The teacher's weights are then held once, and left out of checkpoints.
        net, defaults, options["copy"] = net.to(run.device), ADAPTERS if lora else PRETRAINED, False

    def trainable_copy() -> nn.Module:
        return fg.diffusion.with_lora(net, lora) if lora else copy.deepcopy(net)

    def adam(rate: float, every: int = 1) -> fg.optim.Optimizer:
        updates = max(1, run.horizon // every)  # A schedule counts its own optimiser's updates.
        return fg.optim.adam(fg.schedules.cosine(rate, rate / 10, updates), (0.0, 0.99))

    n_critic = 1 if method == "ladd" else n_critic or defaults.n_critic

    torch.manual_seed(run.seed % 2**64)  # The new weights do not depend on where the teacher came from.
    layers, lr = layer or feature_layers(net, method), defaults.lr if lr is None else lr
    with torch.no_grad():
        blank, label = torch.zeros(1, *data.shape, device=run.device), torch.tensor([0], device=run.device)
        features = schedule.call(
            fg.nets.Features(net, layers), blank, label + 0.5, label if classes else None
        )
    heads = fg.nets.FeatureHeads([x.shape[1:] for x in features]).to(run.device)
    options |= {
        "schedule": schedule,
        "layers": layers,
        "steps": [first_level * (1 - step / student_steps) for step in range(student_steps)],
        "r1": None if r1 == "none" else r1,
        "gamma": gamma,
        "classes": classes,
        "generator_optimizer": adam(lr, n_critic),
        "critic_optimizer": adam(defaults.head_lr),
        "ema": fg.Ema(),
    }
    if levels or method == "dmd2":
        options["levels"] = levels or defaults.levels
    if method == "ladd":
        game = fg.recipes.ladd(net, trainable_copy(), heads, data.shape, **options)
    else:
        game = fg.recipes.dmd2(
            net,
            trainable_copy(),
            trainable_copy(),
            heads,
            data.shape,
            n_critic=n_critic,
            adversarial_weight=defaults.adversarial_weight
            if adversarial_weight is None
            else adversarial_weight,
            guidance=guidance,
            fake_score_optimizer=adam(lr),
            **options,
        )
    run.fit(game, batches)


if __name__ == "__main__":
    main()
