"""The training loop, its run folder, checkpoints and export. See docs/training.md."""

from funcgan.training._checkpoint import horizon, load_checkpoint, save_checkpoint
from funcgan.training._export import export
from funcgan.training._fit import STOP, fit
from funcgan.training._validation import validator
from funcgan.training._weights import init_from

__all__ = ["STOP", "export", "fit", "horizon", "init_from", "load_checkpoint", "save_checkpoint", "validator"]
