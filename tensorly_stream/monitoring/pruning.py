"""Pruning the table of series: a new one is built, and everything that is kept by series moves there.

A cell that has faded away is dropped. At the limit the weakest cells are forgotten too, but not their rows: such a cell
joins the one that has `FORGOTTEN` in place of its label in the mode with the most labels. So every total stays whole.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from tensorly_stream._core.limits import MAX_SERIES
from tensorly_stream.monitoring.constants import LITTLE
from tensorly_stream.monitoring.copies import copy_learner
from tensorly_stream.monitoring.flags import Flags
from tensorly_stream.monitoring.learner import Learner, Log
from tensorly_stream.monitoring.scorer import Scorer
from tensorly_stream.monitoring.series import ALL, FORGOTTEN, Series
from tensorly_stream.monitoring.shares import Share
from tensorly_stream.monitoring.track import Track

FIRST_LIMIT = 256
_FADED_SUMS = ("mass", "size", "n_active", "squares", "n_cells")
#: A cell is dropped once its faded number of steps with rows is below this.
_FADED = LITTLE / 2


def factorize(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a code for each row of indices, and the distinct rows in the order in which they first come."""
    codes = np.zeros(len(indices), np.int64)
    for column in indices.T:
        codes = pd.factorize(codes << 32 | column.astype(np.int64))[0]
    first = np.empty(codes.max(initial=-1) + 1, np.int64)
    first[codes[::-1]] = np.arange(len(codes))[::-1]
    return codes, indices[first]


def is_due(scorer: Scorer) -> bool:
    """Tell whether a full table of series is to be pruned, rather than lengthened."""
    series = scorer.series
    shares = (scorer.learner.means if scorer.averages else scorer.learner.rows).shares
    n_active = shares.faded("n_active")
    is_faded = (n_active < _FADED) & (shares.table["tick"][: series.size] > 0)
    n_idle = np.count_nonzero(is_faded) + np.count_nonzero(series.indices[: series.size] == FORGOTTEN)
    return series.limit >= MAX_SERIES or 4 * int(n_idle) > series.size


class Pruning:
    """A new table of series, and where each old one goes.

    Attributes
    ----------
    targets : ndarray
        The new position of each old series, or -1 if it is dropped.
    is_whole : ndarray
        Whether an old series goes there alone and under its own name.
    """

    def __init__(self, scorer: Scorer, settled: Learner) -> None:
        old = scorer.series
        cells = old.cells()
        strengths = _strengths(scorer, settled)[cells]
        cells = cells[strengths >= _FADED]
        names = _coarsened(old.indices[cells], strengths[strengths >= _FADED])

        # The stream comes first, then the cells, and then the labels of each mode.
        parts = [old.indices[:1], names]
        sources = [np.zeros(1, np.int64), cells]
        for mode in range(old.totals.shape[1] - 1):
            parts.append(np.where(np.arange(old.n_modes) == mode, names, np.uint32(ALL)))
            sources.append(old.totals[cells, mode])
        wanted = np.concatenate(parts)
        codes, indices = factorize(wanted)
        source = np.concatenate(sources)
        is_same = (wanted == old.indices[source]).all(axis=1) & (wanted != FORGOTTEN).all(axis=1)

        totals = np.zeros((len(indices), old.totals.shape[1]), np.uint32)
        of_cells, *of_labels = codes[1:].reshape(old.totals.shape[1], -1)
        for mode, column in enumerate(of_labels):
            totals[of_cells, mode] = column
        limit = min(max(1 << (len(indices) * 3 // 2).bit_length(), FIRST_LIMIT), MAX_SERIES)
        self.series = Series.of(indices, totals, limit)
        self.targets = np.full(old.size, -1)
        self.targets[source[is_same]] = codes[is_same]
        self.is_whole = self.targets >= 0
        self.targets[cells] = of_cells

    def learner(self, old: Learner) -> Learner:
        learner = copy_learner(
            old, self.series, {name: self._shares(track) for name, track in old.tracks().items()}
        )
        for track in learner.tracks().values():
            regulars = track.regulars[: track.n_slots]
            used = np.flatnonzero(regulars["series"] >= 0)
            positions = self._whole_targets(regulars["series"][used])
            regulars["series"][used] = positions
            freed = used[positions < 0]
            track.free_slots[track.n_free : track.n_free + len(freed)] = freed
            track.n_free += len(freed)
            self._move_flags(track.flags)
        return learner

    def log(self, old: Log) -> Log:
        log = Log(len(old.tallies))
        log.size = old.size
        log.first_step = old.first_step
        log.first_exposure = old.first_exposure
        log.tallies[: old.size] = old.tallies[: old.size]
        log.tallies["cell"][: old.size] = self.targets[old.tallies["cell"][: old.size]]
        return log

    def scorer(self, scorer: Scorer) -> Callable[[], None]:
        """Make a scorer's new tables, and return a function that gives them to it and allocates nothing large."""
        whole = np.flatnonzero(self.is_whole)
        tables = {}
        for name, old in scorer.by_series().items():
            tables[name] = np.zeros(self.series.limit * bool(len(old)), old.dtype)
            if len(old):
                tables[name][self.targets[whole]] = old[whole]
        active = scorer.active[: scorer.n_active]
        active = active[self.targets[active] >= 0]
        joined = active[~self.is_whole[active]]
        tables["visits"]["step"][self.targets[joined]] = scorer.step
        for name in "count", "total":
            np.add.at(tables["visits"][name], self.targets[joined], scorer.visits[name][joined])
        active = pd.unique(self.targets[active])
        padded = np.append(active, np.zeros(self.series.limit - len(active), np.int64))

        def finish() -> None:
            scorer.set_by_series(tables)
            scorer.active = padded
            scorer.series = self.series
            scorer.n_active = len(active)
            self._move_flags(scorer.flags)

        return finish

    def _whole_targets(self, positions: np.ndarray) -> np.ndarray:
        return np.where(self.is_whole[positions] & (positions >= 0), self.targets[positions], -1)

    def _move_flags(self, flags: Flags) -> None:
        flags.kept()["series"] = self._whole_targets(flags.kept()["series"])

    def _shares(self, track: Track) -> np.ndarray:
        """Return a track's new shares. A forgotten label has those of its cells."""
        old = track.shares.table[: track.series.size]
        shares = np.zeros(self.series.size, Share.dtype)
        shares["tick"] = track.shares.n_ticks
        shares["is_joined"] = 1
        whole = np.flatnonzero(self.is_whole)
        joined = np.flatnonzero(~self.is_whole & (self.targets >= 0))
        cells = self.targets[joined]
        for name in _FADED_SUMS:
            sums = track.shares.faded(name)[joined]
            for targets in cells, *self.series.totals[cells, :-1].T:
                shares[name] += np.bincount(targets, sums, len(shares))
        shares[self.targets[whole]] = old[whole]
        return shares


def _strengths(scorer: Scorer, settled: Learner) -> np.ndarray:
    """Return, for each series, the faded number of steps in which it has had rows."""
    size = scorer.series.size
    track = settled.means if scorer.averages else settled.rows
    strengths = track.shares.faded("n_active") + (track.shares.table["slot"][:size] > 0)
    strengths += np.bincount(scorer.log.tallies["cell"][: scorer.log.size], minlength=size)
    strengths[scorer.active[: scorer.n_active]] += 1.0
    return strengths


def _coarsened(names: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Forget labels of the weakest cells, mode by mode, until the cells and their labels fill part of the limit."""
    # Of equals, the earlier go first.
    order = np.argsort(strengths, kind="stable")
    n_labels = [len(pd.unique(column)) for column in names.T]
    modes = np.argsort(n_labels, kind="stable")[::-1]
    n_kept = len(names)
    while True:
        for mode in modes:
            cells = factorize(names)[1] if (names == FORGOTTEN).any() else names
            if len(cells) + sum(len(pd.unique(column)) for column in cells.T) <= MAX_SERIES * 5 // 8:
                return names
            n_kept = min(n_kept, MAX_SERIES // 4)
            names[order[: len(names) - n_kept], mode] = FORGOTTEN
        n_kept //= 2
