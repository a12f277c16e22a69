"""The engine's pure primitives: a phase's gradients, applying them, and the moving average."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funcgan import _collectives, _inner, optim, random, tree
from funcgan._engine import scaling
from funcgan._engine.context import Context
from funcgan._engine.parts import Ema, Info, Phase, Rules, names
from funcgan._engine.state import State
from funcgan._modules import derivatives
from funcgan.errors import InputError

# Runs a function with its modules' noise keyed: (function, key maker, device) -> its result.
Drawing = Callable[[Callable[[], Any], Callable[[], Tensor], torch.device], Any]


class Outcome(NamedTuple):
    """What one batch yields. The first three are averaged over micro-batches and ranks."""

    gradients: dict[str, Any]
    variables: dict[str, Tensor]
    logs: dict[str, Tensor]
    peak: Tensor | None
    params: dict[str, dict[str, Tensor]]
    buffers: dict[str, dict[str, Tensor]]


def gradients(
    rules: Rules,
    phase: Phase,
    index: int,
    drawing: Drawing,
    state: State,
    batch: Any,
    step: Tensor,
    shard: Any,
) -> Outcome:
    """Unscaled gradients of `phase`, the game's `index`-th. `shard` numbers the rank and micro-batch."""
    scales = state.scales.get(phase.name, {})
    key = random.fold_in(random.fold_in(state.key, step), shard * 2**16 + index)

    def evaluate() -> Outcome:
        scope = _inner.Scope(scales.get("inner"))
        ctx = Context(rules, state, step, key, names(phase.players), scope)
        with torch.enable_grad(), _inner.opened(scope):
            losses = phase.loss(ctx, batch)
            found = ctx._gradients(
                losses, names(phase.players), scales.get("loss"), create_graph=False, last=True
            )
            _refuse_live_parameters(rules, phase, losses.values())
        if scales:
            found = tree.map(lambda gradient: gradient / scales["loss"], found)
        alone = len(names(phase.players)) == 1
        ctx.log(**{"loss" if alone else f"{player}_loss": loss for player, loss in losses.items()})
        return Outcome(
            found,
            {name: value for name, value in ctx._variables.items() if value is not state.variables[name]},
            ctx._logs,
            torch.stack(scope.peaks).amax() if scope.peaks else None,
            {net: tree.map(Tensor.detach, held) for net, held in ctx._params.items() if rules.owner(net)},
            {net: held for net, held in ctx._buffers.items() if held is not state.buffers[net]},
        )

    # ctx.key() folds in 0, 1, 2 and so on; the modules' own noise takes -1.
    run = functools.partial(drawing, evaluate, lambda: random.fold_in(key, -1), step.device)
    try:
        return run()
    except RuntimeError as error:
        derivatives.explain_missing_derivative(error, run)
        raise


def _refuse_live_parameters(rules: Rules, phase: Phase, losses: Iterable[Tensor]) -> None:
    """A loss that reaches the user's own parameters would use stale weights, and train nothing."""
    if phase.name in rules.audited:
        return
    live = {
        id(param): f"{name!r} of net {net!r}"
        for net, model in rules.models.items()
        for name, param in model._template.named_parameters()
    }
    for node in derivatives.nodes(loss.grad_fn for loss in losses):
        if id(getattr(node, "variable", None)) in live:
            raise InputError(
                f"Phase {phase.name!r} uses the original parameter {live[id(node.variable)]}, which never "
                "trains. Call nets through ctx.net(name); inside a module, reach parameters as "
                "attributes, not through a list or closure that holds the tensor."
            )
    rules.audited.add(phase.name)


def accumulate(total: Outcome | None, outcome: Outcome, share: float) -> Outcome:
    """Folds in a micro-batch, which is `share` of all the samples so far."""
    if total is None:
        return outcome
    means = tree.map(
        lambda old, new: old.lerp(new, share) if old.is_floating_point() else new, total[:3], outcome[:3]
    )
    peak = None if total.peak is None or outcome.peak is None else total.peak.maximum(outcome.peak)
    return Outcome(*means, peak, outcome.params, outcome.buffers)


def _across_ranks(rules: Rules, outcome: Outcome, shard: Tensor) -> Outcome:
    """Floats are averaged. Buffers and integers are rank 0's, as DDP has them."""

    def first(value: Tensor) -> Tensor:
        return torch.where(shard == 0, value, torch.zeros_like(value))

    def share(value: Tensor) -> Tensor:
        return value / rules.world_size if value.is_floating_point() else first(value)

    renormed = {
        net: {name: held[name] for name in rules.models[net]._renormed}
        for net, held in outcome.params.items()
    }
    means, (renormed, buffers) = _collectives.total_tree(
        (tree.map(share, outcome[:4]), tree.map(first, (renormed, outcome.buffers)))
    )
    return Outcome(*means, {net: held | renormed[net] for net, held in outcome.params.items()}, buffers)


def apply(rules: Rules, phase: Phase, state: State, outcome: Outcome, shard: Tensor) -> tuple[State, Info]:
    """Steps the optimisers. Under fp16, a non-finite outcome changes nothing but the scales."""
    if rules.world_size > 1:
        outcome = _across_ranks(rules, outcome, shard)
    params, optimizers = state.params | outcome.params, dict(state.optimizers)
    with torch.no_grad():
        for player, found in outcome.gradients.items():
            trained = rules.trained(player, params.__getitem__)
            updates, optimizers[player] = rules.players[player].optimizer.update(
                found, optimizers[player], trained
            )
            params |= {
                net: params[net] | moved for net, moved in optim.apply_updates(trained, updates).items()
            }
    new = state.replace(
        params=params,
        optimizers=optimizers,
        buffers=state.buffers | outcome.buffers,
        variables=state.variables | outcome.variables,
    )
    logs = outcome.logs
    if phase.name in state.scales:
        losses = [value for name, value in logs.items() if name == "loss" or name.endswith("_loss")]
        outer_peak = _inner.peak((outcome.gradients, torch.zeros_like(state.key)))
        watched = tree.leaves((outer_peak, outcome.variables, outcome.peak, losses))
        finite = torch.stack([leaf.isfinite().all() for leaf in watched]).all()
        scales = scaling.adjust(state.scales[phase.name], finite, outcome.peak, outer_peak)
        new = tree.map(lambda new, old: old if new is old else torch.where(finite, new, old), new, state)
        new = new.replace(scales=state.scales | {phase.name: scales})
        logs = logs | {"skipped": (~finite).float(), "loss_scale": scales["loss"]}
        if outcome.peak is not None:
            logs["inner_scale"] = scales["inner"]
    return new, {f"{phase.name}/{name}": value for name, value in logs.items()}


def average(net: str, ema: Ema, state: State) -> State:
    """Moves `net`'s average toward its parameters."""
    held = state.ema[net]
    half_life = torch.full_like(held["count"], ema.half_life, dtype=torch.float64)
    if ema.ramp_up is not None:
        half_life = half_life.minimum(held["count"].double() * ema.ramp_up)
    gain = 1 - torch.exp2(-1 / half_life)
    params = tree.map(
        lambda mean, now: mean.lerp(now, gain.to(mean.dtype)) if mean.is_floating_point() else now,
        held["params"],
        state.params[net],
    )
    moved = {"params": params, "buffers": dict(state.buffers[net]), "count": held["count"] + 1}
    return state.replace(ema=state.ema | {net: moved})
