"""`--score-every`: a generator's samples against its training data, as it trains."""

import contextlib
import itertools
import warnings

from funcgan import Game, State, metrics, tree
from funcgan.data import Batches
from funcgan.errors import FuncganWarning, InputError
from funcgan.training import _feed
from funcgan.training._fit import Callback
from funcgan.training._logs import Row

_SAMPLES, _CHUNK = 1000, 100
_FIGURES = ("frechet_distance", "kernel_distance", "precision", "recall")


def scorer(game: Game, data: _feed.Data, every: int, log_every: int) -> Callback:
    if every % log_every:
        raise InputError(
            f"Scores are taken at logs. Make --score-every a multiple of --log-every, {log_every}."
        )
    sources = _feed.sources_of(data)
    source = sources[0].source if sources else getattr(data, "dataset", None)
    if source is None:
        raise InputError("--score-every needs the data as funcgan.data.Batches or a DataLoader.")
    count = min(_SAMPLES, Batches(source, 1).describe()["source"]["count"])
    size = min(count, _CHUNK)

    def score(state: State, row: Row) -> Row | None:
        if state.step % every:
            return None
        # The same items and noise every time, so that the curve shows the generator alone.
        fake = (game.sample(state, size, seed=seed).cpu() for seed in range(count // size))
        with (
            contextlib.closing(Batches(source, size).iterate()) as stream,
            # A young generator's range and rank draw warnings, though nothing is wrong.
            warnings.catch_warnings(action="ignore", category=FuncganWarning),
        ):
            real = (tree.leaves(batch)[0] for batch in itertools.islice(stream, count // size))
            figures = metrics.compare(real, fake)
        return {name: figures[name] for name in _FIGURES}

    return score
