"""`funcgan train | sample | evaluate | export`."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
import typer

from funcgan import _files, metrics
from funcgan.cli import _recipes, _tables
from funcgan.cli._command import invoke, new_app
from funcgan.cli._trained import Trained
from funcgan.errors import InputError
from funcgan.training import _export, _pictures

app = new_app(no_args_is_help=True, help="Train a GAN, then sample, evaluate and export its generator.")

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or its checkpoint.")]
Seed = Annotated[int, typer.Option(help="Sets the noise.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1 and so on.")]


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False
)
def train(context: typer.Context) -> None:
    """Train a recipe, or resume its run."""
    if context.args and not context.args[0].startswith("-"):
        _recipes.run(context.args[0], context.args[1:])
        return
    print(f"Usage: funcgan train RECIPE [OPTIONS]\n\nRecipes:\n{_recipes.listing()}\n")
    print("For a recipe's options: funcgan train RECIPE --help")
    if context.args != ["--help"]:
        raise InputError("Name a recipe first, as in: funcgan train wgan-gp")


@app.command()
def sample(
    run: RunFolder,
    count: Annotated[int | None, typer.Option(min=1, help="By default 64 images or 1000 rows.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A .png, .csv or .npy file, or a folder for single images. By default in RUN."),
    ] = None,
    fix: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Give every new row this category.")
    ] = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Write new samples. A table's come in its own units."""
    trained = Trained(run, device)
    if _tables.is_table(trained, fix=fix):
        return _tables.sample(trained, count or 1000, out, seed, fix or ())
    images, classes = _pictures.is_images(next(trained.samples(1, seed))), trained.latents.classes
    count = count or (64 if images else 1000)
    out = out or trained.folder / ("generated.png" if images else "generated.csv")
    batches, suffix = trained.samples(count, seed), out.suffix.lower()
    if images and (not suffix or out.is_dir()):
        for index, image in enumerate(image for batch in batches for image in batch):
            _files.write(out / f"{index:06}.png", _pictures.png(_pictures.picture(image)))
    elif suffix == ".png":
        picture = _pictures.samples_picture(torch.cat(list(batches)), None, trained.data, classes)
        _files.write(out, picture)
    elif suffix == ".csv" and not images:
        _pictures.write_samples(out, torch.cat(list(batches)), trained.data, classes)
    elif suffix == ".npy":
        samples, buffer = torch.cat(list(batches)), io.BytesIO()
        np.save(buffer, _pictures.table(samples, trained.data)[1] if samples.ndim == 2 else samples.numpy())
        _files.write(out, buffer.getvalue())
    else:
        choices = "a folder, or a .png or .npy file" if images else "a .csv, .png or .npy file"
        raise InputError(f"Cannot write these samples as {out}. For --out give {choices}.")
    print(f"Wrote {count} samples to {out}")


@app.command()
def evaluate(
    run: RunFolder,
    data: Annotated[str | None, typer.Option(help="Real data. By default the run's own.")] = None,
    count: Annotated[
        int | None,
        typer.Option(
            min=2,
            help="At most this many samples on each side, by default 10,000. For tabular, the new rows.",
        ),
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="For tabular, a column to predict from the others.")
    ] = None,
    features: Annotated[Literal["default", "dinov2"], typer.Option(help="What to compare in.")] = "default",
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Compare samples with real data: its test split, if it has one. Prints and writes evaluation.json."""
    trained = Trained(run, device)
    if _tables.is_table(trained, target=target):
        return _tables.evaluate(trained, data, count, target, seed)
    real, kind = trained.real(data)
    count = count or 10_000
    rows = torch.randperm(len(real), generator=torch.Generator().manual_seed(0))[:count].sort().values
    batches = (real[part] if isinstance(real, torch.Tensor) else real.batch(part) for part in rows.split(256))
    extractor = metrics.dinov2_features(device=trained.device) if features == "dinov2" else None
    figures = metrics.compare(batches, trained.samples(len(rows), seed), extractor)
    figures = {"step": trained.step, "real": kind, **figures}
    print(json.dumps(figures, indent=2))
    _files.write_json(trained.folder / "evaluation.json", figures)


@app.command()
def export(
    run: RunFolder,
    out: Annotated[Path | None, typer.Option(help="A folder. By default RUN/export.")] = None,
) -> None:
    """Write the generator as a state dict and as a torch.export program."""
    trained = Trained(run)
    out = out or trained.folder / "export"
    facts = {"step": trained.step, "ema": trained.ema, "net": trained.spec, "data": trained.data}
    _export.write(trained.module(), trained.latents, out, facts)
    print(f"Wrote generator.safetensors, generator.pt2 and generator.json to {out}")


def main(args: Sequence[str] | None = None) -> None:
    """Runs the `funcgan` command.

    Args:
        args: Its arguments. By default the command line's.
    """
    invoke(app, args, "funcgan")
