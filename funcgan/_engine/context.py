"""What a loss is handed: nets as plain callables, keys, variables and a log."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from funcgan import _checks, _collectives, _inner, optim, random, tree
from funcgan._engine.parts import Losses, LossFunction, Rules, names
from funcgan._engine.state import State
from funcgan._modules.half import Fp32Statistics, widen
from funcgan._modules.norms import PlainNorms
from funcgan.errors import InputError


class _Net:
    """Calls a net, or through attribute access one of its methods or submodules."""

    def __init__(self, call: Callable[..., Any], method: str = "") -> None:
        self._call, self._method = call, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._method, args, kwargs)

    def __getattr__(self, name: str) -> "_Net":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Net(self._call, f"{self._method}.{name}".lstrip("."))


class Context:
    """One evaluation of one loss. The engine makes it."""

    def __init__(
        self,
        rules: Rules,
        state: State,
        step: Tensor,
        key: Tensor,
        players: Sequence[str],
        scope: _inner.Scope,
    ) -> None:
        self._rules, self._state, self._step, self._scope = rules, state, step, scope
        self._key, self._draws = key, itertools.count()
        self._learning = {net for player in players for net in names(rules.players[player].nets)}
        self._params: dict[str, dict[str, Tensor]] = {}
        self._buffers = dict(state.buffers)
        self._optimizers = dict(state.optimizers)
        self._variables = dict(state.variables)
        self._logs: dict[str, Tensor] = {}
        scope.buffers.append(self._buffers)

    @property
    def step(self) -> Tensor:
        """The number of steps before this one, as an int64 scalar on the device."""
        return self._step

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the parameters."""
        return tree.leaves(self._state.params)[0].dtype

    def net(self, name: str, *, training: bool | None = None) -> Any:
        """The net as a callable. `ctx.net("generator").mapping(z)` calls a submodule or method.

        A player's net runs in training mode and a frozen one in eval mode, unless `training` says otherwise.
        Every call advances a player's buffers; a frozen net's never change.
        """
        self._own_params(name)  # Now, outside any transform or no_grad block that the net is called in.
        owned = self._rules.owner(name) is not None
        return _Net(functools.partial(self._call, name, owned if training is None else training, owned))

    def params(self, name: str) -> dict[str, Tensor]:
        """The net's parameters, for a loss that uses them directly."""
        return dict(self._own_params(name))

    def key(self) -> Tensor:
        """A fresh key. It differs by step, phase, micro-batch, rank and call."""
        return random.fold_in(self._key, next(self._draws))

    def normal(self, *shape: int) -> Tensor:
        """Fresh standard normal noise, in the parameters' dtype."""
        return random.normal(self.key(), shape, self.dtype)

    def uniform(self, *shape: int) -> Tensor:
        """Fresh noise on [0, 1), in the parameters' dtype."""
        return random.uniform(self.key(), shape, self.dtype)

    def variable(self, name: str) -> Tensor:
        """A variable's value, or its schedule's at this step."""
        _checks.one_of("variable", name, [*self._variables, *self._rules.schedules])
        if name in self._variables:
            return self._variables[name]
        return torch.as_tensor(self._rules.schedules[name](self._step), device=self._step.device).to(
            self.dtype
        )

    def set(self, name: str, value: Tensor) -> None:
        """Gives a variable its next value. That of several ranks or micro-batches is their mean."""
        _checks.one_of("variable to set", name, self._variables)
        old = self._variables[name]
        value = self._tensor(value)
        if value.shape != old.shape:
            raise InputError(f"Variable {name!r} has shape {tuple(old.shape)}, not {tuple(value.shape)}.")
        self._variables[name] = value.to(old.dtype)

    def log(self, **values: Tensor) -> None:
        """Puts scalars in the step's `info`, as `"phase/name"`."""
        for name, value in values.items():
            value = self._tensor(value)
            if value.numel() != 1:
                raise InputError(f"Logged {name!r} has shape {tuple(value.shape)}. Log a scalar: its mean().")
            self._logs[name] = value.reshape(()).to(self.dtype)

    def mean(self, values: Tensor) -> Tensor:
        """The mean of all elements, over all ranks."""
        ranks = self._rules.world_size
        return values.mean() if ranks == 1 else _collectives.total(values.mean()) / ranks

    def ahead(
        self,
        loss: LossFunction,
        batch: Any,
        players: str | Sequence[str],
        *,
        steps: int = 1,
        differentiable: bool = True,
    ) -> "Context":
        """The context after `players` take `steps` simultaneous steps on `loss`, with their own optimisers.

        A loss computed there has a gradient for today's parameters. It flows through the updates (unrolling)
        or, with `differentiable=False`, takes them as constants (extragradient). The trial steps' buffers,
        variables and logs are dropped; what is logged, set or run on the result counts as this context's.
        """
        _checks.whole("steps", steps, least=0)
        for player in names(players):
            _checks.one_of("player", player, self._rules.players)
        for net in self._rules.models:
            self._own_params(net)
        future = copy.copy(self)
        future._params, future._optimizers = dict(self._params), dict(self._optimizers)
        for _ in range(steps):
            future._advance(loss, batch, names(players), differentiable)
        return future

    def _advance(
        self, loss: LossFunction, batch: Any, players: tuple[str, ...], differentiable: bool
    ) -> None:
        trial = copy.copy(self)
        trial._buffers, trial._variables, trial._logs = dict(self._buffers), dict(self._variables), {}
        trial._params = dict(self._params)
        self._scope.buffers.append(trial._buffers)
        for player in players:
            for net, trained in self._rules.trained(player, self._own_params).items():
                # New nodes, so that each gradient is a partial derivative at this step alone.
                trial._params[net] = self._params[net] | tree.map(_inner.watched, trained)
        with PlainNorms() if differentiable else nullcontext():
            losses = loss(trial, batch)
        found = trial._gradients(losses, players, self._scope.scale, create_graph=differentiable, last=False)
        found = self._scope.unscale(found)
        if self._rules.world_size > 1:
            found = tree.map(lambda total: total / self._rules.world_size, _collectives.total_tree(found))
        for player, gradients in found.items():
            params = self._rules.trained(player, self._own_params)
            with torch.set_grad_enabled(differentiable):
                update = self._rules.players[player].optimizer.update
                updates, self._optimizers[player] = update(gradients, self._optimizers[player], params)
            for net, moved in optim.apply_updates(params, updates).items():
                self._params[net] = self._params[net] | moved

    def _gradients(
        self, losses: Losses, players: Sequence[str], scale: Tensor | None, *, create_graph: bool, last: bool
    ) -> dict[str, Any]:
        """Each player's gradient of its own loss times `scale`; `None` where the loss does not reach."""
        _check_losses(losses, players)
        result = {}
        for position, (player, loss) in enumerate(losses.items(), 1):
            params = self._rules.trained(player, self._own_params)
            found: Sequence[Tensor | None] = ()
            if loss.requires_grad:
                found = torch.autograd.grad(
                    loss if scale is None else loss * scale,
                    tree.leaves(params),
                    retain_graph=not last or position < len(losses),
                    create_graph=create_graph,
                    allow_unused=True,
                )
            if all(gradient is None for gradient in found):
                raise InputError(
                    f"The loss of player {player!r} does not depend on its nets {list(params)}. Call them "
                    "through ctx.net(name), with no detach() or no_grad()."
                )
            result[player] = tree._unflatten(tree._flatten(params)[1], found)
        return result

    def _own_params(self, net: str) -> dict[str, Tensor]:
        """Clones, because some layers write to their parameters; the compiler removes the needless ones."""
        if net not in self._params:
            _checks.one_of("net", net, self._rules.models)
            self._params[net] = {
                name: param.detach().clone() for name, param in self._state.params[net].items()
            }
            if net in self._learning:
                for name in self._rules.models[net]._trainable:
                    self._params[net][name].requires_grad_()
        return self._params[net]

    def _call(self, net: str, training: bool, owned: bool, method: str, args: Any, kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self._rules.half is not None:
                stack.enter_context(
                    torch.autocast(self._step.device.type, self._rules.half, cache_enabled=False)
                )
                stack.enter_context(Fp32Statistics())
            outputs, buffers = self._rules.models[net]._call(
                self._params[net], self._buffers[net], args, kwargs, training=training, method=method
            )
        if owned:
            self._buffers[net] = buffers
        return outputs if self._rules.half is None else tree.map(widen, outputs)

    def _tensor(self, value: Tensor | float) -> Tensor:
        return (
            value.detach() if isinstance(value, Tensor) else self._step.new_full((), value, dtype=self.dtype)
        )


def _check_losses(losses: Losses, players: Sequence[str]) -> None:
    if not isinstance(losses, Mapping):
        raise InputError(
            f"A loss must return a dict by player, such as {{{players[0]!r}: loss}}, "
            f"not a {type(losses).__name__}."
        )
    for player, loss in losses.items():
        _checks.one_of("player in this phase's losses", player, players)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"has shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r}"
            raise InputError(f"The loss of player {player!r} {found}. Return a scalar tensor: its mean().")
