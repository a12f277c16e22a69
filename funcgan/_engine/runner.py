"""The host side of a step: which stages are due, and whether this shape of batch is compiled."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcgan import tree
from funcgan._engine.parts import Info
from funcgan._engine.state import State
from funcgan._packing import Layout, Packed, Slot, pack, unpack
from funcgan.errors import FuncganWarning, InputError

Stage = Any  # Has `name`, `due(step)`, `run` and `compiled`.

_STRAY_PATIENCE = 20


class _Route(NamedTuple):
    compiled: bool
    device: torch.device
    shard: Packed


class Runner:
    def __init__(
        self, stages: Sequence[Stage], check: Callable[[State, Any], None], *, compile: bool, rank: int
    ) -> None:
        self._stages, self._check, self._compile, self._rank = stages, check, compile, rank
        self._routes: dict[Layout, _Route] = {}
        self._first_of_kind: dict[Any, Layout] = {}
        self._strays = 0  # In a row; -1 once the user has been told.

    def step(self, state: State, batch: Any) -> tuple[State, Info]:
        step = _checked_state(state).step
        return self.run([stage for stage in self._stages if stage.due(step)], state, batch, step + 1)

    def prepare(self, state: State, batch: Any) -> None:
        layout = _pack_batch(batch)[0]
        route = self._routes.get(layout) or self._route(_checked_state(state), batch, layout)
        if self._compile:
            self._routes[layout] = route._replace(compiled=True)
            self.run(self._stages, state, batch, state.step)

    def run(self, stages: Sequence[Stage], state: State, batch: Any, next_step: int) -> tuple[State, Info]:
        packed_batch = _pack_batch(batch)
        compiled, device, shard = self._routes.get(packed_batch[0]) or self._route(
            state, batch, packed_batch[0]
        )
        step = torch.scalar_tensor(state.step, dtype=torch.int64, device=device)
        info: Info = {}
        if compiled:
            self._strays = min(self._strays, 0)
            packed, packed_step = state._pack(), (shard[0], [step])
            for stage in stages:
                packed, logs = stage.compiled(packed, packed_batch, packed_step, shard)
                info.update(unpack(logs))
            return State._lazy(packed, next_step), info
        self._note_stray()
        for stage in stages:
            state, values = stage.run(state, unpack(packed_batch), step, unpack(shard))
            info.update(values)
        return state.replace(step=next_step), info

    def _route(self, state: State, batch: Any, layout: Layout) -> _Route:
        """Checks a new shape of batch, and settles how it runs, so that the same inputs keep their bits."""
        device = state.key.device
        _check_tensors(batch, device)
        self._check(state, batch)
        kind = (layout.structure, *(entry[1:] for entry in layout.entries if isinstance(entry, Slot)))
        compiled = self._compile and self._first_of_kind.setdefault(kind, layout) is layout
        shard = torch.scalar_tensor(self._rank, dtype=torch.int64, device=device)
        return self._routes.setdefault(layout, _Route(compiled, device, pack(shard)))

    def _note_stray(self) -> None:
        if self._compile and self._strays >= 0:
            self._strays += 1
            if self._strays == _STRAY_PATIENCE:
                self._strays = -1
                warnings.warn(
                    f"The last {_STRAY_PATIENCE} steps ran eagerly: their batches are not of the shape "
                    "that was compiled. Call game.prepare(state, batch) to compile another shape.",
                    FuncganWarning,
                    stacklevel=5,
                )


def _checked_state(state: State) -> State:
    if not isinstance(state, State):
        raise InputError(
            f"Expected a State, got {type(state).__name__}. Start with state = game.init(), "
            "then call state, info = game.step(state, batch)."
        )
    return state


def _pack_batch(batch: Any) -> Packed:
    if not isinstance(batch, Tensor):
        for leaf in tree._flatten(batch)[0]:
            if leaf is not None and not isinstance(leaf, Tensor):
                raise InputError(
                    f"A batch holds tensors only, in tuples, lists and dicts; this one has a "
                    f"{type(leaf).__name__}. Convert it with torch.as_tensor, or leave it out."
                )
    return pack(batch)


def _check_tensors(batch: Any, device: torch.device) -> None:
    leaves = tree.leaves(batch)
    if leaves and not any(leaf.numel() for leaf in leaves):
        raise InputError(
            f"The batch is empty, with shape {tuple(leaves[0].shape)}. Pass at least one sample."
        )
    for leaf in leaves:
        if leaf.device != device:
            raise InputError(
                f"The batch is on {leaf.device} and the state on {device}. Use batch.to('{device}')."
            )
