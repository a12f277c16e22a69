"""What a checkpoint says about its run, and whether a call to `fit` is that same run."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from funcgan import tree
from funcgan._engine.game import Game
from funcgan._engine.parts import names
from funcgan._engine.state import State
from funcgan.errors import InputError
from funcgan.nets import _spec
from funcgan.training._checkpoint import Checkpoint
from funcgan.training._files import plain


def describe(game: Game, state: State, data: Any, steps: int, settings: Any, notes: Any) -> dict[str, Any]:
    hyper = {
        f"{player}_{name}": value
        for player, held in state.optimizers.items()
        if isinstance(held, dict)
        for name, value in held.get("hyper", {}).items()
    }
    scalars = {
        name: leaf for name, leaf in tree.named_leaves(state.variables | hyper).items() if not leaf.ndim
    }
    generator = game._rules.models.get("generator")
    return plain(
        {
            "settings": settings or {},
            "notes": notes or {},
            "data": data,
            "game": {
                "phases": {
                    phase.name: {
                        "order": order,
                        "players": names(phase.players),
                        "every": phase.every,
                        "offset": phase.offset,
                    }
                    for order, phase in enumerate(game._phases)
                },
                "precision": game._precision,
                "ema": {net: dataclasses.asdict(ema) for net, ema in game._ema.items()},
                "latents": game.latents and dataclasses.asdict(game.latents),
                "seed_key": state.key,
            },
            "start": {"step": state.step, "values": scalars},
            "horizon": steps,
            "generator": generator and _spec.describe(generator._template),
        }
    )


def continued(checkpoint: Checkpoint, new: dict[str, Any]) -> dict[str, Any]:
    """The record with which to go on from `checkpoint`. Raises if `new` describes another run."""
    old = checkpoint.run
    if old is None:
        return new
    parts = {name: (old[name], new[name]) for name in ("settings", "data", "game")}
    if old["start"]["step"] == new["start"]["step"]:  # Later on, training has moved these.
        parts["initial"] = old["start"]["values"], new["start"]["values"]
    changes = [line for name, pair in parts.items() for line in _differences(name, *pair)]
    if changes:
        listed = "".join(f"\n  {line}" for line in changes[:8])
        raise InputError(
            f"The run in {checkpoint.path.parent} began with other settings:{listed}\n"
            "To resume it, go back to those. For a new run choose another folder (--out), which can start "
            "from these weights with funcgan.init_from (--init-from)."
        )
    return new | {"start": old["start"], "horizon": old["horizon"]}


def _differences(name: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and any(isinstance(item, dict) for item in old):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(f"{name}.{key}", old.get(key), new.get(key))
    elif old != new:
        yield f"{name} was {json.dumps(old):.70}, and is now {json.dumps(new):.70}"
