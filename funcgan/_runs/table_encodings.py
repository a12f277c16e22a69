"""Gives a game of the tabular recipe the encoding that a checkpoint was trained on.

A program builds its `Records` and its game before it names a checkpoint, and goes on using both afterwards.
So they are changed in place. A state or checkpoint that lacks the variable `ENCODING` has the first encoding.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from funcgan import tree
from funcgan._engine.game import Game, runner_of
from funcgan._engine.live import ENCODING, spec_of
from funcgan._engine.state import State
from funcgan.data import Records
from funcgan.data._legacy import encoded_as
from funcgan.errors import InputError
from funcgan.recipes._table_game import BUILT, TableGame

if TYPE_CHECKING:
    from funcgan._runs.checkpoints import Checkpoint


def as_in(stored: Iterable[Mapping[str, Tensor]], game: Game) -> contextlib.AbstractContextManager[None]:
    """Switches `game` and its table to the stored encoding, and back again if the block raises.

    `stored` has the tensors of each checkpoint or file of weights.
    """
    return _switched(stored, BUILT[game][0]) if game in BUILT else contextlib.nullcontext()


@contextlib.contextmanager
def _switched(stored: Iterable[Mapping[str, Tensor]], records: Records) -> Iterator[None]:
    versions = {version for tensors in stored if (version := _version_of(tensors, records))}
    if len(versions) > 1:
        raise InputError(
            "Some of these checkpoints encode their table as funcgan 0.1.0 did, and others do not. "
            "Take both nets from one of them."
        )
    if not versions:
        yield
        return
    with encoded_as(versions.pop(), [records]), _rebuilt(records):
        yield


TableGame.switched = _switched


def state_for(checkpoint: "Checkpoint | None", like: State, game: Game | None = None) -> State:
    """`like`, or if that has another encoding, a stand-in for `checkpoint` to fill.

    The game takes the encoding of `checkpoint`, or without one that of `like`.
    """
    game = game or next((x for x in list(BUILT) if runner_of(x).spec is spec_of(like)), None)
    if game is None or game not in BUILT:
        return like
    with as_in([checkpoint.tensors.outline if checkpoint else tree.named_leaves(like)], game):
        if checkpoint is None or (ENCODING in like.variables) == (ENCODING in runner_of(game).spec.variables):
            return like
        fresh = game.init()
        variables = {name: like.variables.get(name, x) for name, x in fresh.variables.items()}
        optimizers = {
            player: own | {"hyper": like.optimizers.get(player, own)["hyper"]}
            for player, own in fresh.optimizers.items()
        }
        fresh = fresh.replace(key=like.key, step=like.step, variables=variables, optimizers=optimizers)
        checkpoint.fitted(fresh)
        return fresh


def _version_of(tensors: Mapping[str, Tensor], records: Records) -> int | None:
    """A checkpoint of the recipe names its encoding. In a state dict, the first one has a latent fewer."""
    if "variables/share_weight" in tensors:
        return 2 if f"variables/{ENCODING}" in tensors else 1
    size = records.columns.latent_size
    inputs = {x.shape[1:] for name, x in tensors.items() if name.endswith("layers.0.weight")}
    return 1 if size % 2 and (size - 1,) in inputs and (size,) not in inputs else None


@contextlib.contextmanager
def _rebuilt(records: Records) -> Iterator[None]:
    """Builds each game on `records` again, if its nets were made for the other encoding."""
    with contextlib.ExitStack() as undoing:
        for game, (own, build) in list(BUILT.items()):
            old = runner_of(game)
            if own is records and (ENCODING in old.spec.variables) != (records.encoding_version > 1):
                undoing.callback(_become, game, dict(vars(game)))
                _become(game, vars(build()))
        yield
        undoing.pop_all()


def _become(game: Game, attributes: dict[str, object]) -> None:
    old = runner_of(game).follower
    vars(game).clear()
    vars(game).update(attributes)
    runner_of(game).follower.succeed(old)
