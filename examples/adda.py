"""Adapts a classifier from labelled source images to unlabelled target images, by three methods.

The target's labels, if it has any, only score the final encoders: on its test split, if it has one.
"""

from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor, nn
from typer import Option

import funcgan as fg


class RandomZoom(nn.Module):
    def __init__(self, amount: float) -> None:
        super().__init__()
        self.amount = amount

    def forward(self, images: Tensor) -> Tensor:
        if not self.training or not self.amount:
            return images
        factors = (self.amount * (2 * torch.rand(len(images), 2, 1, device=images.device) - 1)).exp()
        transforms = torch.eye(2, 3, device=images.device) * factors
        grid = F.affine_grid(transforms, list(images.shape), align_corners=False)
        return F.grid_sample(images + 1, grid, align_corners=False) - 1  # The margin is black.


def subset(data: fg.data.Images | fg.data.Table, count: int, seed: int) -> Tensor:
    return fg.random.permutation(fg.random.key(seed), len(data))[:count]


@torch.no_grad()
def logits(net: nn.Module, images: Tensor) -> Tensor:
    device = next(net.parameters()).device
    return torch.cat([net.eval()(part.to(device)).cpu() for part in images.split(256)])


def draw(features: dict[str, tuple[Tensor, Tensor]]) -> Figure:
    figure = Figure(figsize=(3.6 * len(features), 3.8), layout="constrained")
    for index, (title, (source, target)) in enumerate(features.items(), 1):
        joined = torch.cat([source, target]).numpy()
        points = TSNE(perplexity=min(30, len(joined) / 3), random_state=0).fit_transform(joined)
        axes = figure.add_subplot(1, len(features), index, title=title, xticks=[], yticks=[])
        for label, own in (("source", points[: len(source)]), ("target", points[len(source) :])):
            axes.scatter(own[:, 0], own[:, 1], s=5, label=label)
    figure.axes[0].legend()
    return figure


@fg.cli.command(data="digits", steps=1000, batch_size=64, size="28", channels=1)
def main(
    run: fg.cli.Run,
    source: Annotated[str | None, Option(help="Labelled images. By default --data.")] = None,
    target: Annotated[str, Option(help="Images of the same classes.")] = "slanted-digits",
    source_count: Annotated[int, Option(min=1, help="The most source images to train on.")] = 2000,
    target_count: Annotated[int, Option(min=1, help="The most target images to train on.")] = 1800,
    pretrain_steps: int = 1000,
    zoom: Annotated[float, Option(help="Log-range of the random zoom in pretraining; 0 for none.")] = 0.3,
    lr: float = 2e-4,
    dann_strength: float = 0.1,
    score_on: Annotated[Literal["test", "train"], Option(help="Use train while tuning.")] = "test",
) -> None:
    labelled, unlabelled = run.load(source), run.load(target)
    if labelled.labels is None:
        raise fg.errors.InputError("The source needs labels. Put each class's images in a sub-folder.")
    chosen, classes = subset(labelled, source_count, run.seed), len(labelled.classes)
    source_images, source_labels = labelled.batch(chosen), labelled.labels[chosen]
    target_images = unlabelled.batch(subset(unlabelled, target_count, run.seed))
    with_labels = fg.data.Batches((source_images, source_labels), run.batch_size, seed=run.seed)
    sources = fg.data.Batches(source_images, run.batch_size, seed=run.seed)
    targets = fg.data.Batches(target_images, run.batch_size, seed=run.seed + 1)

    zoomed = nn.Sequential(RandomZoom(zoom), fg.nets.lenet(labelled.shape)).to(run.device)
    game = fg.recipes.classifier(zoomed, nn.Linear(500, classes).to(run.device), **run.game_options)
    state = run.fit(game, with_labels, steps=pretrain_steps, stage="source_only")
    body, head = game.module(state, "encoder").get_submodule("1"), game.module(state, "head")
    encoder = nn.Sequential(body, head)

    # Each method starts from that classifier, with the same steps, batches and rate. As in their papers,
    # ADDA's critic sees the logits, and DANN's the features before them.
    critic, wide_critic = (fg.nets.mlp([size, 500, 500, 1]).to(run.device) for size in (classes, 500))
    adam = fg.optim.adam(lr, (0.5, 0.999))
    options: dict = {"encoder_optimizer": adam, "critic_optimizer": adam, **run.game_options}
    ramp = fg.schedules.sigmoid_ramp(dann_strength, run.horizon)
    games = {
        "gradient_reversal": fg.recipes.adda(encoder, critic, loss=fg.losses.minimax, **options),
        "dann": fg.recipes.dann(body, wide_critic, head, strength=ramp, **options),
        "adda": fg.recipes.adda(encoder, critic, **options),
    }
    encoders: dict[str, nn.Module] = {"source_only": encoder}
    for name, game in games.items():
        batches = (with_labels if name == "dann" else sources, targets)
        state = run.fit(game, batches, stage=None if name == "adda" else name)
        parts = ("encoder", "head") if name == "dann" else ("encoder",)
        encoders[name] = nn.Sequential(*(game.module(state, part) for part in parts))
    if not run.is_first:
        return

    held_out = score_on == "test" and "test" in fg.data.splits(target)
    scored = run.load(target, split="test") if held_out else unlabelled
    images = scored.batch(subset(scored, 10_000, 0))
    if scored.labels is not None:
        # By name: the two domains may number their classes differently.
        names = [labelled.classes.index(name) if name in labelled.classes else -1 for name in scored.classes]
        truth = torch.tensor(names)[scored.labels[subset(scored, 10_000, 0)]]
        hits = {name: logits(net, images).argmax(1) == truth for name, net in encoders.items()}
        run.summarize(**{name: hit.float().mean().item() for name, hit in hits.items()})
        run.summarize(scored_on=f"the target's {'test split' if held_out else 'training images'}")
    reference = logits(encoder, source_images[:300])
    stages = {"Before": encoder, "After ADDA": encoders["adda"]}
    features = {title: (reference, logits(net, images[:300])) for title, net in stages.items()}
    draw(features).savefig(run.out / "features.png", dpi=90)


if __name__ == "__main__":
    main()
