"""`funcgan train pix2pix` with its defaults, on Fashion-MNIST pictures whose lower half is hidden.

`--data` is a folder with Fashion-MNIST's idx files, as Debian's `dataset-fashion-mnist` installs. The first
1,200 training pictures are written as pairs of PNG files. The first 1,000 test pictures are filled in by
`funcgan sample --input`, and take no part in training. The baseline answers with the training pictures'
median, pixel by pixel. Errors are mean absolute ones, from 0 to 1.
"""

import statistics
import time
from pathlib import Path
from typing import Annotated

import measure
import numpy as np
import typer
from PIL import Image

import funcgan as fg

TRAINING, UNSEEN, HALF = 1200, 1000, 14


def pictures(data: Path, split: str, count: int) -> np.ndarray:
    items = fg.data.load(data, split=split).batch(range(count))
    return ((items[:, 0] + 1) * 127.5).round().byte().numpy()


def write(folder: Path, images: np.ndarray, *, hide: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        if not (path := folder / f"{index:04}.png").exists():
            Image.fromarray(image * (np.arange(len(image)) < HALF)[:, None] if hide else image).save(path)


def main(
    data: Annotated[Path, typer.Option(help="Fashion-MNIST's folder.")],
    flags: Annotated[list[str] | None, typer.Argument(help="After --, more flags for the recipe.")] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    out: Path = Path("runs/inpainting"),
) -> None:
    training, unseen = pictures(data, "train", TRAINING), pictures(data, "test", UNSEEN)
    write(out / "pairs/A/train", training, hide=True)
    write(out / "pairs/B/train", training, hide=False)
    write(out / "unseen", unseen, hide=True)
    baseline = np.abs(np.median(training, 0) - unseen) / 255
    rows = []
    for seed in range(seeds):
        run, began = out / f"seed-{seed}", time.process_time()
        train = ["train", "pix2pix", "--data", out / "pairs", "--out", run, "--steps", 1500, "--seed", seed]
        fg.cli.main([*map(str, train), *(flags or ())])
        seconds = time.process_time() - began
        fg.cli.main(["sample", str(run), "--input", str(out / "unseen"), "--out", str(run / "filled")])
        filled = np.stack([np.asarray(Image.open(path)) for path in sorted((run / "filled").iterdir())])
        error = np.abs(filled.astype(float) - unseen) / 255
        row = {"seed": seed, "CPU seconds": seconds}
        for part, top in (("hidden half", HALF), ("whole", 0)):
            ours, theirs = error[:, top:].mean(), baseline[:, top:].mean()
            row |= {f"{part}: error": ours, f"{part}: median's": theirs, f"{part}: ratio": ours / theirs}
        rows.append(row)
    means = {name: statistics.mean(row[name] for row in rows) for name in rows[0]}
    measure.print_table([*rows, means | {"seed": "mean"}])
    measure.save(out / "results.json", rows)


if __name__ == "__main__":
    typer.run(main)
