"""The training loop, and its data as one endless stream of batches on the device."""

import contextlib
import importlib.util
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm.auto import tqdm

from funcgan import _checks, _collectives, _files, _trees, tree
from funcgan._engine.game import Game, runner_of
from funcgan._engine.state import State
from funcgan._files import PathLike
from funcgan.data import Batches, prefetch
from funcgan.data._batches import Batch, Stream, map_tensors
from funcgan.data._items import Items
from funcgan.errors import DivergedError, FuncganError, FuncganWarning, InputError
from funcgan.training import _checkpoint, _folder, _processes, _resume
from funcgan.training._folder import SUMMARY, Folder
from funcgan.training._logs import Log, Row, Window
from funcgan.training._processes import Signals, Votes

Callback = Callable[[State, Row], Mapping[str, object] | None]
Data = Iterable[Batch]  # Or `Batches` in tuples and dicts.

_MAX_PENDING = 1000  # Infos held at once, however rare logs and saves are.
_REFERENCE_ROWS = 2000


def fit(
    game: Game,
    state: State,
    data: Data,
    *,
    steps: int,
    out: PathLike | None = None,
    log_every: int = 100,
    save_every: int = 1000,
    settings: Mapping[str, object] | None = None,
    notes: Mapping[str, object] | None = None,
    callbacks: Sequence[Callback] = (),
    tensorboard: bool = False,
    progress: bool = True,
) -> State:
    """Trains until `state.step` is `steps`. If the folder `out` has a later checkpoint, resumes from that.

    Args:
        game: The method to train.
        state: The state to start from, such as `game.init()`.
        data: A `Batches`, tuples and dicts of them, or any iterable of batches, which is repeated.
        steps: The step at which to stop. It is a total, not a number to add.
        out: The run folder. Without one nothing is written.
        log_every: Steps between log rows.
        save_every: Steps between checkpoints. The last step is always saved.
        settings: JSON-able values that must be the same for the run to resume.
        notes: JSON-able values that are recorded with the run, and may change.
        callbacks: Called as `callback(state, row)` at each log, on rank 0. A dict returned joins the row.
        tensorboard: Also write the rows for TensorBoard. It needs the `tensorboard` extra.
        progress: Show a bar and notices on stderr.
    """
    _check_arguments(game, state, steps, log_every, save_every, callbacks)
    if tensorboard and out is None:
        raise InputError("tensorboard=True needs a folder to write in. Pass out=.")
    if tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError("TensorBoard is not installed. Run: pip install tensorboard")
    ranks = runner_of(game).spec.world_size
    rank = _collectives.rank() if ranks > 1 else 0
    path = None if out is None else Path(out).expanduser()
    say = _say if progress and rank == 0 else lambda message: None
    sources = _sources(data)
    totals: dict[str, list[float]] = {}
    saved = None

    with _processes.reporting_lost_ranks(ranks), contextlib.ExitStack() as stack:
        # The ranks vote at each log and save, so they must agree on when those are.
        log_every, save_every = _processes.on_first(lambda: (log_every, save_every), ranks)
        checkpoint = _processes.on_first(lambda: _claim(path, stack), ranks) if path else None
        digest = _resume.data_digest(sources or data) if path else None
        if checkpoint and checkpoint.run:
            if (begun := _resume.sources_as_begun(sources, checkpoint.run, digest)) is not sources:
                sources, digest = begun, _resume.data_digest(begun)
            elif "seen" not in checkpoint.run and not any(isinstance(b.source, Items) for b in sources):
                _resume.warn_of_new_reading(data)
        described = [batches.describe() for batches in sources] or None
        digests = _processes.from_all(digest, ranks)
        record = _folder.new_record(game, state, described, digests, steps, settings, notes)
        if checkpoint:
            record, saved = _folder.continued_record(checkpoint, record), checkpoint.step
            restored = checkpoint.restore(state).replace(step=checkpoint.step)
            state = restored if checkpoint.step > state.step else state
            totals = checkpoint.run["window"] if checkpoint.run and checkpoint.step == state.step else {}
            if state.step < steps:
                say(f"resuming {path} from step {state.step}")
                if record["data"] is None and rank == 0 and state is restored:
                    warnings.warn(
                        "The position in your own iterable cannot be restored: it starts from its beginning, "
                        "so this resume is not exact. funcgan.data.Batches resumes exactly.",
                        FuncganWarning,
                        stacklevel=2,
                    )
        if state.step >= steps:
            say(f"the run is already at step {state.step}; ask for more steps to extend it")
            # A run that was killed just after its last save still lacks its pictures and summary.
            if path is None or _processes.on_first((path / SUMMARY).exists, ranks):
                return state

        stream = stack.enter_context(
            contextlib.closing(_stream(data, sources, state.step, state.key.device, rank, ranks))
        )
        first = next(stream)
        if state.step < steps:
            game.prepare(state, first)
        folder = None
        if path is not None and rank == 0:
            # A run's last row may cover part of a window. An extension takes it back and completes it.
            reopened = bool(totals) and state.step < steps
            log = stack.enter_context(contextlib.closing(Log(path, state.step - reopened, tensorboard)))
            folder = Folder(path, game, record, log, _real_samples(sources, first))
            folder.clear_after(state.step)
        bar = stack.enter_context(
            tqdm(
                total=max(steps, state.step),
                initial=state.step,
                disable=not progress or rank > 0,
                unit="step",
                dynamic_ncols=True,
                mininterval=0.2 if sys.stderr.isatty() else 10.0,
            )
        )
        window = Window(totals, runner_of(game).spec.precision == "fp16")
        callbacks = callbacks if rank == 0 else ()
        loop = _Loop(game, state, steps, log_every, save_every, window, folder, callbacks, bar, saved)
        with Signals() as signals:
            stop = loop.run(first, stream, signals, ranks)
            bar.close()
            _processes.on_first(loop.finish, ranks)
        if stop := stop or signals.received:
            kept = "" if path is None else f" and saved in {path}; run the same command to resume"
            say(f"stopped at step {loop.state.step}{kept}")
            signals.leave(stop)
        return loop.state


@dataclass
class _Loop:
    game: Game
    state: State
    steps: int
    log_every: int
    save_every: int
    window: Window
    folder: Folder | None
    callbacks: Sequence[Callback]
    bar: tqdm
    saved: int | None  # The step of the checkpoint on disk.

    def __post_init__(self) -> None:
        self._batch: Batch = None  # The latest.
        rows = self.folder.log.rows if self.folder else []
        self._origin = time.monotonic() - (rows[-1].get("seconds", 0.0) if rows else 0.0)
        self._start = self.state.step

    def run(self, first: Batch, rest: Iterator[Batch], signals: Signals, ranks: int) -> int:
        """The signal that stopped the run, or 0."""
        batches, self._batch = itertools.chain([first], rest), first
        votes = Votes(self.state.key.device)
        try:
            stop = 0
            while self.state.step < self.steps and not stop:
                gaps = [every - self.state.step % every for every in (self.log_every, self.save_every)]
                count = min(*gaps, self.steps - self.state.step, _MAX_PENDING)
                if ranks == 1:
                    stop = self._advance_alone(count, batches, signals)
                else:
                    stop = self._advance_together(count, batches, signals, votes)
                self._attend(last=bool(stop) or self.state.step == self.steps)
            return stop
        except InputError as error:
            if not 0 < _rows(self._batch) < _rows(first):
                raise
            raise InputError(
                f"{error}\nThis batch has {_rows(self._batch)} of the usual {_rows(first)} rows. To leave "
                "out the short batch that ends an epoch, give the DataLoader drop_last=True, or use "
                "funcgan.data.Batches."
            ) from error
        except DivergedError as error:
            if self.folder is None or self.saved is None:
                raise
            raise DivergedError(f"{error} The checkpoint of step {self.saved} is kept.") from None

    def finish(self) -> None:
        if self.folder is None:
            return
        if self.state.step < self.steps:
            self.folder.draw(self.state)
            return
        if self.window.totals and all(row["step"] < self.state.step for row in self.folder.log.rows[-1:]):
            self._log()  # An extension took this row back, and was killed before its first save.
        self.folder.finish(self.state)

    def _advance_alone(self, count: int, batches: Iterator[Batch], signals: Signals) -> int:
        """It reads no field of the state between steps, which would unpack it."""
        step, keep, tick = self.game.step, self.window.pending.append, self.bar.update
        try:
            for _ in range(count):
                self._batch = next(batches)
                self.state, info = step(self.state, self._batch)
                keep(info)
                tick()
                if signals.received:
                    break
        except Exception:
            # States are immutable, so the last one is whole even if a batch or a step has failed.
            if self.state.step > self._start:
                self._attend(last=True)
            if not signals.received:  # The signal may have killed a DataLoader's workers.
                raise
        return signals.received

    def _advance_together(self, count: int, batches: Iterator[Batch], signals: Signals, votes: Votes) -> int:
        """Steps count only once a vote has shown that every rank had its batches."""
        end, stop = self.state.step + count, 0
        while self.state.step < end and not stop:
            state, infos, failure = self.state, [], None
            length = min(votes.gap, end - state.step)
            for _ in range(length):
                try:
                    self._batch = self._batch if failure else next(batches)
                except Exception as error:  # The others wait in this step's collectives, so it must be taken.
                    failure = error
                state, info = self.game.step(state, self._batch)
                infos.append(info)
            stop, failed = votes.take(length, signals.received, failure is not None)
            if not failed:
                self.state = state
                self.window.pending += infos
                self.bar.update(length)
            elif not stop:
                if self.state.step > self._start:
                    _processes.on_first(lambda: self._attend(last=True), dist.get_world_size())
                raise failure or FuncganError(
                    "Another rank could not read its data. Its output has the cause."
                )
        return stop

    def _attend(self, *, last: bool) -> None:
        state, moved = self.state, bool(self.window.pending)
        self.window.absorb(state)
        closes = state.step % self.log_every == 0
        if moved and (closes or state.step == self.steps):
            self._log()
            if closes:
                self.window.totals = {}
        if (last or state.step % self.save_every == 0) and state.step != self.saved:
            if last or self.folder is not None:
                _checkpoint.refuse_non_finite(state)
            if self.folder is not None:
                self.folder.save(state, self.window.totals)
                self.saved = state.step

    def _log(self) -> None:
        means = self.window.means()
        row = {"step": self.state.step, "seconds": round(time.monotonic() - self._origin, 3), **means}
        for callback in self.callbacks:
            if isinstance(figures := callback(self.state, dict(row)), Mapping):
                row |= _files.as_json(figures) | {"step": self.state.step}
        if self.folder is not None:
            self.folder.add(self.state, row, self.log_every)
        losses = (f"{name}={value:.3g}" for name, value in means.items() if name.endswith("loss"))
        self.bar.set_postfix_str(" ".join(losses).replace("/loss", ""), refresh=False)


def _rows(batch: Batch) -> int:
    return next((len(leaf) for leaf in tree.leaves(batch) if leaf.ndim), 0)


def _claim(path: Path, stack: contextlib.ExitStack) -> _checkpoint.Checkpoint | None:
    stack.enter_context(_folder.claimed(path))
    return _checkpoint.read(path) if (path / _checkpoint.NAME).exists() else None


def _say(message: str) -> None:
    print(f"funcgan: {message}", file=sys.stderr, flush=True)


def _check_arguments(
    game: Game, state: State, steps: int, log_every: int, save_every: int, callbacks: Sequence[Callback]
) -> None:
    if not isinstance(game, Game):
        raise InputError(f"fit takes a Game first, not a {type(game).__name__}. Make one with a recipe.")
    if _checkpoint.checked(state).key.ndim:
        raise InputError("This state is a sweep's. Use sweep.step, or take one with sweep.member.")
    for name, value in (("steps", steps), ("log_every", log_every), ("save_every", save_every)):
        _checks.whole(name, value)
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions, each taking (state, row).")


def _sources(data: Data) -> list[Batches]:
    """The `Batches` in `data`; none if it is an iterable of the user's own."""
    leaves = _trees.flatten(data)[0]
    sources = [leaf for leaf in leaves if isinstance(leaf, Batches)]
    if sources and len(sources) < len(leaves):
        raise InputError("data mixes Batches with other things. Make every part a funcgan.data.Batches.")
    unbatched = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if not sources and (
        unbatched or isinstance(data, Tensor | np.ndarray | str | Mapping) or not isinstance(data, Iterable)
    ):
        raise InputError(
            f"data must yield batches, which a {type(data).__name__} does not. Pass "
            "funcgan.data.Batches(data, batch_size), after funcgan.data.load if it is a path."
        )
    return sources


def _real_samples(sources: list[Batches], batch: Batch) -> Tensor | None:
    """Real samples to draw beside generated ones."""
    real = next(iter(tree.leaves(batch)), None)
    if real is not None and real.ndim == 2 and sources:
        with contextlib.closing(Batches(sources[0].source, _REFERENCE_ROWS).iterate()) as stream:
            return tree.leaves(next(stream))[0]
    return real


def _stream(
    data: Data, sources: list[Batches], start: int, device: torch.device, rank: int, ranks: int
) -> Stream:
    streams = [part.iterate(start, device=device, rank=rank, world_size=ranks) for part in sources]
    if isinstance(data, Batches):
        return streams[0]
    return _zipped(streams, _trees.flatten(data)[1]) if streams else _repeated(data, start, device)


def _zipped(streams: list[Stream], structure: Any) -> Stream:
    try:
        for parts in zip(*streams, strict=True):
            yield structure.unflatten(parts)
    finally:
        for part in streams:
            part.close()


def _set_epoch(loader: object, epoch: int) -> None:
    """Without this a `DistributedSampler` repeats one order."""
    if callable(tell := getattr(loader, "set_epoch", None)):
        tell(epoch)
    if isinstance(loader, DataLoader):
        _set_epoch(loader.dataset, epoch)
    for name in ("sampler", "batch_sampler"):
        if (part := getattr(loader, name, None)) is not None and part is not loader:
            _set_epoch(part, epoch)


def _first_epoch(data: Iterable[Batch], start: int) -> int:
    """One that a resumed run has not begun, since it starts from the epoch's first batch."""
    try:
        return -(-start // max(1, len(data))) if isinstance(data, Sized) else start
    except TypeError:  # A DataLoader over a data set of unknown length.
        return start


def _repeated(data: Iterable[Batch], start: int, device: torch.device) -> Stream:
    advice = "data has no batches. Give it at least one."
    for epoch in itertools.count(_first_epoch(data, start)):
        _set_epoch(data, epoch)
        empty = True
        # Batches that are already in memory gain nothing from a thread.
        batches = (
            (map_tensors(lambda tensor: tensor.to(device), batch) for batch in data)
            if isinstance(data, list | tuple)
            else prefetch(data, device)
        )
        with contextlib.closing(batches):
            for batch in batches:
                empty = False
                yield batch
        if empty:
            raise InputError(advice)
        advice = "data ran out and cannot start again. Pass a list, a DataLoader or an endless iterator."
