"""One phase, or one moving average, bound to the eager and the compiled way of running it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from funcgan import tree
from funcgan._compiler import Compiler
from funcgan._engine import update
from funcgan._engine.parts import Ema, Info, Phase, Rules, names
from funcgan._engine.state import State
from funcgan._modules.draws import DrawRouter, KeyedDraws
from funcgan._packing import pack, unpack
from funcgan.errors import InputError


def _always_keyed(function: Callable[[], Any], key: Callable[[], Tensor], device: torch.device) -> Any:
    with KeyedDraws(key):
        return function()


class PhaseStage:
    """`run` and `compiled` take (state, batch, step, shard), the latter packed, and give (state, info)."""

    def __init__(self, rules: Rules, phase: Phase, index: int, pieces: int, compiler: Compiler) -> None:
        self.name, self._phase, self._rules, self._pieces = phase.name, phase, rules, pieces
        self.nets = {net for player in names(phase.players) for net in names(rules.players[player].nets)}
        self._gradients = functools.partial(update.gradients, rules, phase, index, DrawRouter().run)
        self._apply = functools.partial(update.apply, rules, phase)
        traceable = functools.partial(update.gradients, rules, phase, index, _always_keyed)

        def traced_gradients(*args: Any) -> tuple[update.Outcome]:
            with self._tracing():
                return (traceable(*args),)

        def traced(state: State, batch: Any, step: Tensor, shard: Tensor) -> tuple[State, Info]:
            return self._apply(state, *traced_gradients(state, batch, step, shard), shard)

        self.traced = traced
        label = f"phase {phase.name!r}"
        self.compiled: Callable[..., Any] = compiler.wrap(label, traced, self.run)
        if pieces > 1:
            # Micro-batches loop on the host: one graph for them all would take that much longer to compile.
            self._compiled_gradients = compiler.wrap(
                label, traced_gradients, lambda *a: (self._gradients(*a),)
            )
            self._compiled_apply = compiler.wrap(f"the update of {label}", self._apply, self._apply)
            self.compiled = self._accumulate_compiled

    def due(self, step: int) -> bool:
        return step % self._phase.every == self._phase.offset

    def run(self, state: State, batch: Any, step: Tensor, shard: Tensor) -> tuple[State, Info]:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(
                False
            ):  # Autograd takes no tensor made in that mode, but takes a clone.
                return self.run(*tree.map(torch.clone, (state, batch, step, shard)))
        return self._apply(state, self._accumulate(self._gradients, state, batch, step, shard), shard)

    def _accumulate_compiled(self, *packed: Any) -> Any:
        def gradients(*args: Any) -> update.Outcome:
            return unpack(self._compiled_gradients(*map(pack, args))[0])

        outcome = self._accumulate(gradients, *map(unpack, packed))
        return self._compiled_apply(packed[0], pack(outcome), packed[3])

    def _accumulate(
        self, gradients: Callable[..., update.Outcome], state: State, batch: Any, step: Tensor, shard: Tensor
    ) -> update.Outcome:
        if self._pieces == 1:
            return gradients(state, batch, step, shard)
        sizes = [len(leaf) for leaf in tree.leaves(batch) if leaf.ndim]
        if not sizes:
            raise InputError("accumulate needs a batch with a first axis to split.")
        pieces, total, seen = max(1, min(self._pieces, *sizes)), None, 0
        for index in range(pieces):
            piece = tree.map(functools.partial(_piece, pieces, index), batch)
            outcome = gradients(state, piece, step, shard * self._pieces + index)
            size = next(len(leaf) for leaf in tree.leaves(piece) if leaf.ndim)
            seen += size
            total = update.accumulate(total, outcome, size / max(seen, 1))
            state = state.replace(
                params=state.params | outcome.params, buffers=state.buffers | outcome.buffers
            )
        assert total is not None
        return total

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for model in self._rules.models.values():
                stack.enter_context(model._throwaway_copies())
            yield


def _piece(pieces: int, index: int, leaf: Tensor) -> Tensor:
    return leaf.tensor_split(pieces)[index] if leaf.ndim else leaf


class EmaStage:
    """Follows any step on which one of `movers` ran."""

    def __init__(self, net: str, ema: Ema, movers: list[PhaseStage], compiler: Compiler) -> None:
        self.name, self._net, self._ema, self._movers = f"{net}_ema", net, ema, movers
        self.traced = self.run
        self.compiled: Callable[..., Any] = compiler.wrap(f"the average of {net!r}", self.run, self.run)

    def due(self, step: int) -> bool:
        return any(stage.due(step) for stage in self._movers)

    def run(self, state: State, batch: Any, step: Tensor, shard: Tensor) -> tuple[State, Info]:
        return update.average(self._net, self._ema, state), {}
