"""The run folder. Only rank 0 has one."""

import math
import time
from pathlib import Path
from typing import Any

from torch import Tensor

from funcgan._engine.game import Game
from funcgan._engine.state import State
from funcgan.training import _checkpoint, _files, _pictures
from funcgan.training._logs import Log, Row

SUMMARY = "summary.json"

_SNAPSHOTS = 10  # Over the steps with which the run began.
_REDRAW_SECONDS = 30.0
_TABLE_ROWS = 1000


class Folder:
    def __init__(self, path: Path, game: Game, record: dict[str, Any], log: Log, real: Tensor | None) -> None:
        self.path, self.log = path, log
        self._game, self._record, self._real = game, record, real
        self._drawn = time.monotonic()

    def clear_after(self, step: int) -> None:
        """Removes what a stopped run left beyond its checkpoint."""
        snapshots = self.path.glob("samples/step_" + "[0-9]" * 9 + ".png")
        stale = [path for path in snapshots if int(path.stem[5:]) > step]
        with _files.writing(self.path):
            for path in (*stale, *self.path.glob("." + "?" * 32 + ".partial"), self.path / SUMMARY):
                path.unlink(missing_ok=True)

    def add(self, state: State, row: Row, log_every: int) -> None:
        self.log.append(row)
        if state.step % (math.ceil(self._record["horizon"] / _SNAPSHOTS / log_every) * log_every or 1) == 0:
            self._draw_samples(state, snapshot=True)
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self.draw(state)

    def save(self, state: State, totals: dict[str, list[float]]) -> None:
        self.log.sync()
        _checkpoint.write(self.path / _checkpoint.NAME, state, self._record | {"window": totals})

    def draw(self, state: State, *, final: bool = False) -> None:
        self._draw_samples(state, snapshot=final, table=True)
        _files.write(self.path / "losses.png", _pictures.png(_pictures.curves(self.log.rows)))
        self._drawn = time.monotonic()

    def finish(self, state: State) -> None:
        """The summary comes last, so it marks a finished run."""
        self.draw(state, final=True)
        latest = {name: value for row in self.log.rows for name, value in row.items()}
        _files.write_json(self.path / SUMMARY, latest | {"step": state.step, "compiled": self._game.compiled})

    def _draw_samples(self, state: State, *, snapshot: bool, table: bool = False) -> None:
        latents = self._game.latents
        if latents is None or "generator" not in state.params:
            return
        rows = self._real is not None and self._real.ndim == 2
        samples = self._game.sample(
            state, _TABLE_ROWS if rows else 8 * _pictures.grid_columns(latents.classes)
        )
        if not isinstance(samples, Tensor):
            return
        data = source(self._record)
        content = _pictures.png(_pictures.samples_picture(samples, self._real, data, latents.classes))
        _files.write(self.path / "samples.png", content)
        if snapshot:
            _files.write(self.path / "samples" / f"step_{state.step:09}.png", content)
        if table and samples.ndim == 2:
            _pictures.write_samples(self.path / "samples.csv", samples, data, latents.classes)


def source(record: dict[str, Any]) -> dict[str, Any]:
    """The description of the data set that the generator imitates; empty if there is none."""
    return record["data"][0]["source"] if record["data"] else {}
