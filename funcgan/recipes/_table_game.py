"""Lets the tabular recipe take weights from funcgan 0.1.0, which encoded tables differently.

`_runs/table_encodings.py` does the switching, and handles checkpoints. This file handles state dicts that go
straight into a game or its generator.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from funcgan import Game, State
from funcgan.data import Records

Switch = Callable[[Iterable[Mapping[str, Tensor]], Records], AbstractContextManager[None]]

# Each game's table, and how to build the game again for weights that have the table's other encoding.
BUILT: WeakKeyDictionary[Game, tuple[Records, Callable[[], Game]]] = WeakKeyDictionary()
_MACHINERY = frozenset(vars(nn.Module()))


class TableGame(Game):
    switched: Switch  # Set by `table_encodings`, which recipes cannot import.

    def init(
        self, seed: int = 0, *, weights: Mapping[str, nn.Module | Mapping[str, Tensor]] | None = None
    ) -> State:
        given = (x.state_dict() if isinstance(x, nn.Module) else x for x in (weights or {}).values())
        with TableGame.switched(given, BUILT[self][0]):
            return super().init(seed, weights=weights)


class FitsOldWeights:
    """A hook before `load_state_dict`. For old weights, it switches the table and resizes the generator."""

    def __init__(self, records: Records | None = None, make: Callable[[], nn.Module] = nn.Module) -> None:
        self._records, self._make = records, make

    def __deepcopy__(self, memo: object) -> "FitsOldWeights":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return FitsOldWeights, ()  # A pickled generator must not hold the table's real rows.

    def __call__(self, generator: Any, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
        first, size = weights.get(f"{prefix}layers.0.weight"), generator.latent_size
        if self._records is None or not size % 2 or first is None or first.shape[1:] != (size - 1,):
            return
        with TableGame.switched([{"layers.0.weight": first}], self._records), torch.random.fork_rng([]):
            resized = self._make()
        for own, new in zip(generator.modules(), resized.modules(), strict=True):
            vars(own).update({name: x for name, x in vars(new).items() if name not in _MACHINERY})
        for param, blank in zip(generator.parameters(), resized.parameters(), strict=True):
            param.data = blank.data.to(param)  # An optimiser may hold these parameters already.
