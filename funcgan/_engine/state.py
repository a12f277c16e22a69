"""Everything that changes during training, as one immutable pytree."""

import dataclasses
from typing import TYPE_CHECKING, Any

from torch import Tensor

from funcgan import tree
from funcgan._packing import Packed, pack, unpack


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class State:
    """Made by `Game.init`. A step returns a new one, and shares the tensors that it did not change."""

    params: dict[str, dict[str, Tensor]]  # By net, then as named_parameters().
    buffers: dict[str, dict[str, Tensor]]  # By net, then as named_buffers().
    optimizers: dict[str, Any]  # By player.
    variables: dict[str, Tensor]
    scales: dict[str, dict[str, Tensor]]  # By phase; empty unless the precision is fp16.
    ema: dict[str, dict[str, Any]]  # By net: "params", "buffers" and "count".
    key: Tensor
    step: int

    def replace(self, **changes: Any) -> "State":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        return f"State(step={self.step}, nets={list(self.params)}, variables={list(self.variables)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return State, tuple(getattr(self, name) for name in _FIELDS)

    # Between compiled steps a state stays a flat list: building its dicts would cost more than a small step.
    def _pack(self) -> Packed:
        return vars(self).get("_packed") or pack(self.replace(step=0))

    @staticmethod
    def _lazy(packed: Packed, step: int) -> "State":
        state = object.__new__(State)
        vars(state).update(_packed=packed, step=step)
        return state

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            packed = vars(self).get("_packed")
            if packed is not None and name in _FIELDS:
                for field, value in vars(unpack(packed)).items():
                    vars(self).setdefault(field, value)
                vars(self).pop("_packed", None)
            return object.__getattribute__(self, name)


_FIELDS = tuple(field.name for field in dataclasses.fields(State))
tree._register(State, _FIELDS)
