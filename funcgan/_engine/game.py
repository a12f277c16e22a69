"""Nets, players and phases, turned into `init` and a pure `step`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from funcgan import _checks, _collectives, _inner, optim, random, tree
from funcgan._compiler import Compiler
from funcgan._engine import scaling
from funcgan._engine.context import Context
from funcgan._engine.parts import PRECISIONS, Ema, Info, Phase, Player, Rules, names
from funcgan._engine.runner import Runner, Stage
from funcgan._engine.stage import EmaStage, PhaseStage
from funcgan._engine.state import State
from funcgan._latents import Latents
from funcgan._model import Model
from funcgan._modules.draws import KeyedDraws
from funcgan.errors import InputError
from funcgan.schedules import Hyper


class Game:
    """A training method. Phases run in the order given; a net that no player owns is frozen.

    `variables` are numbers or tensors that live in the state, or schedules of the step.
    `ema` names the nets of which a moving average is kept.
    `latents` is what the net named "generator" takes; with it the game can `sample`.
    `check_batch(ctx, batch)` runs eagerly on the first batch of each shape, and raises if it is unfit.
    `precision` is "fp32" (the modules' own dtype), "bf16" or "fp16".
    `compile=True` falls back to eager with a warning; `"require"` raises instead.
    `accumulate` splits each batch into that many micro-batches.
    `distributed` averages over the default process group, if there is one when the game is made.
    """

    def __init__(
        self,
        nets: Mapping[str, nn.Module],
        players: Mapping[str, Player],
        phases: Sequence[Phase],
        *,
        variables: Mapping[str, Hyper] | None = None,
        ema: Mapping[str, Ema] | None = None,
        latents: Latents | None = None,
        check_batch: Callable[[Context, Any], None] | None = None,
        precision: str = "fp32",
        compile: bool | Literal["require"] = True,
        accumulate: int = 1,
        distributed: bool = True,
    ) -> None:
        _checks.one_of("precision", precision, PRECISIONS)
        _checks.one_of("value of compile", compile, (True, False, "require"))
        _checks.whole("accumulate", accumulate)
        variables = variables or {}
        self._variables = {name: value for name, value in variables.items() if not callable(value)}
        self._rules = Rules(
            {name: Model(module, name) for name, module in nets.items()},
            dict(players),
            {name: value for name, value in variables.items() if callable(value)},
            PRECISIONS[precision],
            _collectives.world_size() if distributed else 1,
        )
        self._phases, self._ema, self._check_batch = tuple(phases), dict(ema or {}), check_batch
        self._precision, self._accumulate, self._latents = precision, accumulate, latents
        _check_definition(self._rules, self._phases, self._ema)
        self._compiler = Compiler(enabled=bool(compile), required=compile == "require")
        movers = [
            PhaseStage(self._rules, phase, i, accumulate, self._compiler) for i, phase in enumerate(phases)
        ]
        self._stages: list[PhaseStage | EmaStage] = [*movers]
        for net, average in self._ema.items():
            self._stages.append(EmaStage(net, average, [s for s in movers if net in s.nets], self._compiler))
        self._runner = self._new_runner(self._stages, lambda state, batch: (state, batch))

    @property
    def compiled(self) -> bool:
        """Whether every phase that has run so far was compiled."""
        return self._compiler.compiles > 0 and not self._compiler.failures

    @property
    def cycle(self) -> int:
        """The number of steps after which the pattern of phases repeats."""
        return math.lcm(*(phase.every for phase in self._phases))

    @property
    def latents(self) -> Latents | None:
        """What the generator takes, if the game has one."""
        return self._latents

    def init(
        self, seed: int = 0, *, weights: Mapping[str, nn.Module | Mapping[str, Tensor]] | None = None
    ) -> State:
        """The first state: copies of the modules' weights, in their dtype, on their device.

        `weights` replaces those of some nets, by a like module or its state dict. `seed` sets the noise.
        """
        rules, weights = self._rules, weights or {}
        for net in weights:
            _checks.one_of("net", net, rules.models)
        copies = {net: model.init(weights.get(net)) for net, model in rules.models.items()}
        device, dtype = _placement(copies, self._precision)
        key = random.key(seed, device)
        if rules.world_size > 1:
            copies, key = _collectives.from_first_rank((copies, key))
        params = {net: pair[0] for net, pair in copies.items()}
        buffers = {net: pair[1] for net, pair in copies.items()}
        state = State(
            params=params,
            buffers=buffers,
            optimizers={
                name: player.optimizer.init(rules.trained(name, params.__getitem__))
                for name, player in rules.players.items()
            },
            variables={
                name: torch.as_tensor(
                    value, dtype=None if isinstance(value, Tensor) else dtype, device=device
                )
                for name, value in self._variables.items()
            },
            scales={phase.name: scaling.init(device) for phase in self._phases if self._precision == "fp16"},
            ema={
                net: {"params": params[net], "buffers": buffers[net], "count": torch.zeros_like(key)}
                for net in self._ema
            },
            key=key,
            step=0,
        )
        return tree.map(lambda leaf: leaf.detach().clone(), state)

    def step(self, state: State, batch: Any) -> tuple[State, Info]:
        """Runs the phases that are due, all on `batch`: a tensor, or tensors in tuples and dicts.

        `state` stays valid. `info` maps `"phase/name"` to scalars on the device. The first shape of batch
        is compiled; others run eagerly, unless given to `prepare`.
        """
        return self._runner.step(state, batch)

    def prepare(self, state: State, batch: Any) -> None:
        """Compiles every phase now, for batches shaped like this one. Nothing is trained."""
        self._runner.prepare(state, batch)

    def set(self, state: State, **values: float | Tensor) -> State:
        """`state` with other variables, or optimiser settings such as `critic_lr`. Nothing recompiles."""
        variables, optimizers = dict(state.variables), dict(state.optimizers)
        places = {name: (variables, name) for name in variables}
        for player, held in state.optimizers.items():
            if isinstance(held, dict) and "hyper" in held:
                optimizers[player] = held | {"hyper": dict(held["hyper"])}
                places |= {f"{player}_{name}": (optimizers[player]["hyper"], name) for name in held["hyper"]}
        for name, value in values.items():
            _checks.one_of("setting (one on a schedule cannot be set)", name, places)
            holder, slot = places[name]
            if holder is not variables:
                optim._check_setting(name, slot, value)
            old = holder[slot]
            holder[slot] = torch.as_tensor(value, dtype=old.dtype, device=old.device).detach().clone()
            if holder[slot].shape != old.shape:
                raise InputError(f"{name} has shape {tuple(old.shape)}, not {tuple(holder[slot].shape)}.")
        return state.replace(variables=variables, optimizers=optimizers)

    def module(self, state: State, net: str, *, ema: bool = False) -> nn.Module:
        """An ordinary module with copies of the net's weights, or of their moving average."""
        _checks.one_of("net", net, self._rules.models)
        if ema:
            _checks.one_of("net with a moving average", net, state.ema)
            return self._rules.models[net].module(state.ema[net]["params"], state.ema[net]["buffers"])
        return self._rules.models[net].module(state.params[net], state.buffers[net])

    def sample(self, state: State, count: int, *, seed: int = 0) -> Tensor:
        """Samples from the generator in eval mode, or from its moving average if one is kept."""
        _checks.whole("count", count)
        if self._latents is None or "generator" not in state.params:
            raise InputError(
                'To sample, a game needs a net named "generator" and latents=funcgan.Latents(shape).'
            )
        held = state.ema.get("generator") or {
            name: getattr(state, name)["generator"] for name in ("params", "buffers")
        }
        latent_key, noise_key = random.split(random.key(seed, state.key.device))
        inputs = self._latents.inputs(latent_key, count, tree.leaves(held["params"])[0].dtype)
        model = self._rules.models["generator"]
        with torch.no_grad():
            return model.apply(held["params"], held["buffers"], *inputs, key=noise_key, training=False)[0]

    def _new_runner(self, stages: Sequence[Stage], solo: Callable[[State, Any], tuple[State, Any]]) -> Runner:
        """`solo` gives the state and batch of one run, from those that the stages take."""

        def check(state: State, batch: Any) -> None:
            state, batch = solo(state, batch)
            if state.key.ndim:
                raise InputError("This state is a sweep's. Use sweep.step, or take one with sweep.member.")
            if self._check_batch is not None:
                step = torch.full_like(state.key, state.step)
                with KeyedDraws(lambda: state.key):
                    self._check_batch(Context(self._rules, state, step, state.key, (), _inner.Scope()), batch)

        rank = _collectives.rank() if self._rules.world_size > 1 else 0
        return Runner(stages, check, compile=self._compiler.enabled, rank=rank)


def _placement(copies: Any, precision: str) -> tuple[torch.device, torch.dtype]:
    devices = {leaf.device for leaf in tree.leaves(copies)}
    if len(devices) > 1:
        raise InputError(
            f"The nets are on {' and '.join(sorted(map(str, devices)))}. Move them to one device."
        )
    dtypes = {p.dtype for params, _ in copies.values() for p in params.values() if p.is_floating_point()}
    if len(dtypes) > 1 or (precision != "fp32" and dtypes != {torch.float32}):
        raise InputError(
            f"The nets' parameters are {' and '.join(sorted(map(str, dtypes)))}, with "
            f"precision={precision!r}. Call .float() on each net: mixed precision keeps fp32 parameters."
        )
    return devices.pop(), dtypes.pop()


def _check_definition(rules: Rules, phases: Sequence[Phase], ema: Mapping[str, Ema]) -> None:
    for name, player in rules.players.items():
        for net in names(player.nets):
            _checks.one_of(f"net of player {name!r}:", net, rules.models)
            if rules.owner(net) != name:
                raise InputError(
                    f"Net {net!r} belongs to {rules.owner(net)!r} and {name!r}. Give it one player."
                )
        if not any(rules.models[net]._trainable for net in names(player.nets)):
            raise InputError(f"Player {name!r} has nothing to train. Call requires_grad_(True) on its nets.")
    titles = [phase.name for phase in phases]
    if not titles or len(set(titles)) < len(titles):
        raise InputError(f"A game needs at least one phase, each with a name of its own, not {titles}.")
    for phase in phases:
        for name in names(phase.players):
            _checks.one_of(f"player of phase {phase.name!r}:", name, rules.players)
    for net, average in ema.items():
        if not isinstance(average, Ema):
            raise InputError(f"ema takes a funcgan.Ema(half_life), not {average!r}.")
        _checks.one_of("trained net to average", net, [net for net in rules.models if rules.owner(net)])
    # Each net gets its own copy of the weights, which would untie what two nets share.
    holders: dict[int, str] = {}
    for net, model in rules.models.items():
        for name, param in model._template.named_parameters():
            if rules.owner(net) and param.requires_grad and holders.setdefault(id(param), net) != net:
                raise InputError(
                    f"Nets {holders[id(param)]!r} and {net!r} share the parameter {name!r}, and would train "
                    "separate copies. Make the shared part a net of its own, or pass a copy.deepcopy."
                )
