"""What a training script is handed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from funcgan import Game, State, distributed, training
from funcgan.cli._flags import Flags, load_options
from funcgan.data import Images, Table, load
from funcgan.data._builtin import NAMES
from funcgan.recipes._options import GameOptions
from funcgan.training import _checkpoint, _files, _ranks
from funcgan.training._fit import Callback
from funcgan.training._folder import SUMMARY


@dataclass(kw_only=True)
class Run(Flags):
    """The shared flags as attributes, with `device` as this process's `torch.device`.

    `horizon` is the `--steps` with which the run began: build schedules on it, so that extending keeps them.
    """

    horizon: int = field(init=False)
    _settings: dict[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.out = self.out.expanduser()
        self.device = distributed.init(self.device)
        self.horizon = _ranks.on_first(self._first_steps, distributed.world_size())
        self._loaded: dict[str, dict[str, Any]] = {}
        torch.manual_seed(self.seed % 2**64)

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, which alone should write files."""
        return distributed.rank() == 0

    @property
    def game_options(self) -> GameOptions:
        """The keywords that the flags set on any recipe or `Game`."""
        return {"precision": self.precision, "compile": self.compile, "accumulate": self.accumulate}

    def load(self, path: str | os.PathLike[str] | None = None, **overrides: Any) -> Images | Table:
        """`funcgan.data.load` of `path` or `--data`, with the data flags and then `overrides`."""
        path, options = self.data if path is None else path, load_options(self) | overrides
        data = load(path, **options)
        if isinstance(path, str | os.PathLike):
            where = path if path in NAMES else str(Path(path).expanduser().resolve())
            self._loaded[data.describe()["fingerprint"]] = {"path": where, "options": options}
        return data

    def fit(
        self,
        game: Game,
        data: Any,
        *,
        steps: int | None = None,
        stage: str | None = None,
        state: State | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> State:
        """`funcgan.fit` under the flags, in `--out` or its sub-folder `stage`.

        It starts from `state`, or else from `--init-from`, or else from `game.init(seed)`.
        """
        out = self.out / (stage or "")
        if state is None:
            resumes = _ranks.on_first((out / _checkpoint.NAME).exists, distributed.world_size())
            if self.init_from is None or resumes:
                state = game.init(self.seed)
            else:
                state = training.init_from(game, self.init_from / (stage or ""), seed=self.seed)
        shared = {"seed": self.seed, "batch_size": self.batch_size, "init_from": self.init_from}
        state = training.fit(
            game,
            state,
            data,
            steps=self.steps if steps is None else steps,
            out=out,
            log_every=self.log_every,
            save_every=self.save_every,
            settings=self._settings | shared,
            notes={"horizon": self.horizon, "stage": stage, "loaded": self._loaded},
            callbacks=callbacks,
            tensorboard=self.tensorboard,
        )
        if self.is_first:
            print(f"Step {state.step} is in {out}")
        return state

    def summarize(self, **figures: Any) -> None:
        """Prints `figures`, and merges them into `summary.json`."""
        if self.is_first:
            figures = _files.plain(figures)
            _files.write_json(self.out / SUMMARY, _files.read_json(self.out / SUMMARY) | figures)
            for name, value in figures.items():
                print(f"{name}: {value:.4g}" if isinstance(value, float) else f"{name}: {value}")

    def _first_steps(self) -> int:
        own = _checkpoint.recorded_run(self.out / _checkpoint.NAME)
        if own is not None:
            return own["notes"].get("horizon", own["horizon"])
        for path in sorted(self.out.glob(f"*/{_checkpoint.NAME}")):
            stage = _checkpoint.recorded_run(path)
            if stage is not None and stage["notes"].get("stage") == path.parent.name:
                return stage["notes"]["horizon"]
        return self.steps
