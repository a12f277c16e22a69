"""How sharp and how varied a run's digits are, to a linear classifier that was fitted to real ones."""

from pathlib import Path

import measure
import numpy as np
import torch
import typer
from sklearn.linear_model import LogisticRegression

import funcgan as fg

FITTED, SURE = 1200, 0.9


def scores(samples: torch.Tensor | None = None) -> dict[str, float]:
    """For `samples`, or for the real digits that the classifier has not seen."""
    digits = fg.data.load("digits")
    assert digits.labels is not None
    real = digits.batch(range(len(digits))).flatten(1).numpy()
    order = np.random.default_rng(0).permutation(len(real))
    judge = LogisticRegression(max_iter=2000).fit(real[order[:FITTED]], digits.labels.numpy()[order[:FITTED]])
    chances = judge.predict_proba(real[order[FITTED:]] if samples is None else samples.flatten(1).numpy())
    shares = np.bincount(chances.argmax(1), minlength=10) / len(chances)
    return {"sure": float((chances.max(1) > SURE).mean()), "rarest class": float(shares.min())}


def main(run: Path = Path("runs/wgan_gp")) -> None:
    out = run / "digits.npy"
    fg.cli.main(["sample", str(run), "--count", "5000", "--out", str(out)])
    measure.print_table(
        [{"digits": "real", **scores()}, {"digits": str(run), **scores(torch.from_numpy(np.load(out)))}]
    )


if __name__ == "__main__":
    typer.run(main)
