"""How the Poisson and the missing-cells models take new data. Nothing here changes the model that it is given.

Both solve a row from *sums* over its cells, but sums that were taken at early factors cannot be corrected later. So
the latest entries are kept in an `EntryStore`, and a batch gets one of three treatments, by how much is new:

======== ============================== ====================================================================
Update   Any batch                      Sweeps over its cells alone; the sums stand for all earlier ones
Review   A tenth of the store is new    Sweeps over the store from the factors as they are; patterns may come
Fit      The store has grown by half    A static fit of the store, from scratch
======== ============================== ====================================================================

So over time, an entry costs a fixed number of sweeps. Entries that the store has no room for, on a cluster too,
are *retired*: only their sums remain. A model that has any is never fitted from scratch again.

A window holds all of its cells itself. Each call sweeps over them briefly, and what is new is judged by how far that
moves the error.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from tensorly_stream._core.kinds import MISSING
from tensorly_stream.incremental.ledgers.ledger import Learnt, Ledger
from tensorly_stream.incremental.ledgers.records import Records, Write, by_mode
from tensorly_stream.incremental.ledgers.store import EntryStore
from tensorly_stream.incremental.settings import Settings
from tensorly_stream.models import engine
from tensorly_stream.models.algebra import hadamard, normalize
from tensorly_stream.models.cells import Cells, PackedCells
from tensorly_stream.models.options import Init

#: The most entries that the store holds after a review.
STORE_SIZE = 2**20
# What is new, as shares of the store added up over the batches, when a review and when a fit is due.
_REVIEW_AT = 0.1
_FIT_AT = 0.4
# What a call costs whatever its size, in cells. A store of a few times this is reviewed in every call.
_CALL = 256
# A window's new slices count in full if they move its `Ledger.misfit` by this share, and else at least
# by this share.
_USUAL = 0.2


def of_factors(
    kind: type[Ledger], settings: Settings, factors: Sequence[np.ndarray], rng: np.random.Generator
) -> Ledger:
    """Return the model whose past is the tensor of these factors."""
    model = replace(
        kind.empty(settings, len(factors)),
        shape=tuple(map(len, factors)),
        fixed=settings.options.fixed_factors(factors),
        seed=int(rng.integers(2**62)),
        unreviewed=_REVIEW_AT,
    )
    return _all_retired(_with_all(model, model.learnt_from_factors(factors)))


def started(
    empty: Ledger, cells: Cells, shape: tuple[int, ...], init: Init, rng: np.random.Generator
) -> Ledger:
    """Return the model of a first call's cells."""
    model = replace(_grown(empty, shape), fixed=empty.settings.options.fixed_factors(init))
    cells = cells.nearby(STORE_SIZE)
    if len(cells.used[0]):
        model = _keeping(_fitted(model, cells, init, rng, is_first=True), cells)
    return replace(model, seed=int(rng.integers(2**62)))


def added(model: Ledger, cells: Cells, shape: tuple[int, ...]) -> tuple[Ledger, list[Write]]:
    """Give a batch its treatment. Return the next model, and the writes that make it valid."""
    rng = model.rng()
    model = _grown(model, shape)
    cells = cells.nearby(STORE_SIZE)
    if not len(cells.used[0]):
        return model, []
    if not model.shared:
        return _keeping(_refitted(model, cells, rng), cells), []
    if not isinstance(cells, PackedCells):
        return _all_retired(_reviewed(_all_retired(model), cells, rng)), []
    n_new = len(cells.values)
    n_old = max(model.store.n_entries, 1)
    model = replace(
        model,
        store=model.store.plus(cells, model.age),
        unreviewed=model.unreviewed + (n_new + _CALL) / (n_old + sum(shape)),
        unfitted=model.unfitted + n_new / n_old + model.is_swamped_by(cells),
    )
    if not _is_fit_due(model) and model.unreviewed < _REVIEW_AT:
        return _updated(model, cells, rng)
    model = replace(model, store=model.store.without_faded(model.age))
    held = _cells_of(model, model.store)
    return _trimmed((_refitted if _is_fit_due(model) else _reviewed)(model, held, rng)), []


def slid(model: Ledger, cells: Cells, shape: tuple[int, ...], kept: Sequence[np.ndarray]) -> Ledger:
    """Fit a window's cells alone. ``kept[mode][row]`` is the row's index until now, or -1 for a new slice."""
    rng = model.rng()
    records = [records.taken(rows) for records, rows in zip(model.records, kept, strict=True)]
    model = replace(model, shape=shape, records=records, retired=[], n_updates=model.n_updates + 1, errors=())
    if not len(cells.used[0]):
        widths = model.widths(model.settings.rank)
        return replace(model, records=[Records.zeros(size, *widths) for size in shape], shared={})
    if not model.shared:
        return _refitted(model, cells, rng)
    brief = _with_all(model, model.review(cells, rng, is_thorough=False)[0])
    new_share = max(np.count_nonzero(rows < 0) / len(rows) for rows in kept)
    squares = brief.misfit, model.misfit
    change = 1 - min(squares) / max(squares) if max(squares) else 0.0
    news = min(_USUAL * new_share + change / _USUAL, new_share or math.inf)
    brief = replace(brief, unreviewed=model.unreviewed + news, unfitted=model.unfitted + news)
    if _is_fit_due(brief):
        return _refitted(brief, cells, rng)
    if brief.unreviewed < _REVIEW_AT:
        return brief
    thorough = _reviewed(brief, cells, rng)
    return replace(thorough, errors=brief.errors + thorough.errors)


def _grown(model: Ledger, shape: tuple[int, ...]) -> Ledger:
    """Return the model at the start of a call: of its shape, and faded once more."""
    return replace(
        model,
        shape=shape,
        records=[records.with_room(size) for records, size in zip(model.records, shape, strict=True)],
        n_updates=model.n_updates + 1,
        age=model.age - math.log(model.settings.forgetting),
        errors=(),
    )


def _is_fit_due(model: Ledger) -> bool:
    return model.unfitted >= _FIT_AT and not model.retired and not model.fixed


def _refitted(model: Ledger, cells: Cells, rng: np.random.Generator) -> Ledger:
    """Return a fit other than the first call's. It starts at random, but for the fixed factors."""
    init: Init = "random"
    if model.fixed:
        init = [
            model.fixed.get(mode, np.ones((size, model.settings.rank)))
            for mode, size in enumerate(model.shape)
        ]
    return _fitted(model, cells, init, rng, is_first=False)


def _fitted(old: Ledger, cells: Cells, init: Init, rng: np.random.Generator, is_first: bool) -> Ledger:
    """Return the static fit of these cells. The user's callback and progress bar follow only the first."""
    settings = old.settings
    options = (
        settings.options
        if is_first
        else replace(settings.silenced().options, n_iter_max=settings.most_sweeps)
    )
    fit = engine.start(cells, settings.rank, init, options, rng, return_errors=is_first)
    errors = engine.improve(fit, cells, old.shape, options, old.fixed, return_errors=True)
    learnt = old.learnt_from_fit(fit, cells, errors)
    whole = learnt._replace(means=old.spread(learnt.means, cells), sums=old.spread(learnt.sums, cells))
    new = replace(_with_all(old, whole), columns=np.arange(settings.rank), unreviewed=0.0, unfitted=0.0)
    if not old.shared:
        return new
    pairs = zip(normalize(old.factors())[1], normalize(new.factors())[1], strict=True)
    likeness = np.abs(hadamard([np.einsum("ir,is->rs", before, after) for before, after in pairs]))
    return replace(new, columns=linear_sum_assignment(likeness, maximize=True)[1])


def _reviewed(model: Ledger, cells: Cells, rng: np.random.Generator) -> Ledger:
    learnt, retired = model.review(cells, rng, is_thorough=True)
    reviewed = replace(_with_all(model, learnt), unreviewed=0.0)
    return _with_retired(reviewed, retired) if model.retired else reviewed


def _updated(model: Ledger, cells: Cells, rng: np.random.Generator) -> tuple[Ledger, list[Write]]:
    learnt = model.update(cells, rng)
    changes = zip(
        model.records, cells.used, by_mode(learnt.means, learnt.sums, cells.used, model.age), strict=True
    )
    writes = [write for records, rows, new in changes for write in records.writes(rows, new)]
    return replace(model, shared=learnt.shared, errors=tuple(learnt.errors)), writes


def _keeping(model: Ledger, cells: Cells) -> Ledger:
    """Put the first cells into the store. A window's are kept by the estimator."""
    if model.settings.window is not None:
        return model
    if not isinstance(cells, PackedCells):
        return _all_retired(model)
    return _trimmed(replace(model, store=model.store.plus(cells, model.age)))


def _trimmed(model: Ledger) -> Ledger:
    """Retire the oldest entries, if the store has too many."""
    if model.store.n_entries <= STORE_SIZE:
        return model
    oldest, latest = model.store.split(STORE_SIZE)
    cells = _cells_of(model, oldest)
    retired = model.retired_sums() + model.spread(model.sums_of(cells), cells)
    return replace(_with_retired(model, retired), store=latest)


def _cells_of(model: Ledger, store: EntryStore) -> PackedCells:
    return store.cells(model.shape, model.kind == MISSING, model.age)


def _all_retired(model: Ledger) -> Ledger:
    return replace(
        _with_retired(model, model.sums(model.all_rows())), store=EntryStore.empty(len(model.shape))
    )


def _with_all(model: Ledger, learnt: Learnt) -> Ledger:
    records = by_mode(learnt.means, learnt.sums, model.all_rows(), model.age)
    error = learnt.errors[-1] if learnt.errors and math.isfinite(learnt.errors[-1]) else 0.0
    return replace(model, records=records, shared=learnt.shared, errors=tuple(learnt.errors), error=error)


def _with_retired(model: Ledger, sums: np.ndarray) -> Ledger:
    return replace(model, retired=by_mode(np.zeros((len(sums), 0)), sums, model.all_rows(), model.age))
