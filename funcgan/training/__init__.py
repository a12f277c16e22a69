"""The training loop, its run folder, checkpoints and export. See docs/training.md."""

from funcgan.training._checkpoint import horizon, init_from, load_checkpoint, save_checkpoint
from funcgan.training._export import export
from funcgan.training._fit import fit

__all__ = ["export", "fit", "horizon", "init_from", "load_checkpoint", "save_checkpoint"]
