"""The infos of the steps since the last log row, reduced to means and checked."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from funcgan._engine.parts import Info
from funcgan._engine.scaling import MIN_SCALE
from funcgan._engine.state import State
from funcgan.errors import DivergedError


class Window:
    """`totals` maps each name to its sum and count. They are saved, so a row can span a resume."""

    def __init__(self, totals: dict[str, list[float]], fp16: bool) -> None:
        self.totals, self._fp16 = totals, fp16
        self.pending: list[Info] = []

    def absorb(self, state: State) -> None:
        """Folds in the pending infos, of which the last led to `state`. Raises if training diverged."""
        columns: dict[str, list[Tensor]] = defaultdict(list)
        for info in self.pending:
            for name, value in info.items():
                columns[name].append(value)
        values = {name: torch.stack(column).cpu().double().numpy() for name, column in columns.items()}
        if self._fp16:
            _refuse_collapse(state)
            values = {name: self._unskipped(name, values) for name in values}
        if not all(np.isfinite(column).all() for column in values.values()):
            self._blame(state.step - len(self.pending) + 1)
        for name, column in values.items():
            total, count = self.totals.get(name, (0.0, 0))
            # Added strictly in order, so the sum does not depend on where the run was stopped.
            self.totals[name] = [float(np.append(total, column).cumsum()[-1]), count + len(column)]
        self.pending.clear()

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in sorted(self.totals.items()) if count}

    def _unskipped(self, name: str, values: dict[str, np.ndarray]) -> np.ndarray:
        phase, _, term = name.rpartition("/")
        skipped = values.get(f"{phase}/skipped")
        if skipped is None or term in ("skipped", "loss_scale", "inner_scale"):
            return values[name]
        return values[name][skipped == 0]

    def _blame(self, first_step: int) -> None:
        for step, info in enumerate(self.pending, first_step):
            bad = [
                (phase, term)
                for (phase, _, term), value in ((name.rpartition("/"), value) for name, value in info.items())
                if not value.isfinite() and not (self._fp16 and info.get(f"{phase}/skipped"))
            ]
            if bad:
                phase = bad[0][0]  # Later phases only inherit it.
                terms = [term for where, term in bad if where == phase]
                terms = [term for term in terms if term != "loss" and not term.endswith("_loss")] or terms
                found = ", ".join(f"{term} is {float(info[f'{phase}/{term}'])}" for term in terms)
                raise DivergedError(
                    f"Training diverged at step {step}, in phase {phase!r}: {found}. Check the data for "
                    "non-finite values, or lower the learning rate."
                )


def _refuse_collapse(state: State) -> None:
    for phase, scales in state.scales.items():
        for kind in ("loss", "inner"):
            if scales[kind] <= MIN_SCALE:
                raise DivergedError(
                    f"By step {state.step} the fp16 {kind} scale of phase {phase!r} collapsed, after "
                    f"{int(scales['skipped'])} skipped updates: its values are non-finite at any scale. "
                    "Check the data, lower the learning rate, or use the precision bf16 or fp32."
                )
