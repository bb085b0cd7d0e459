"""Larger tables, for more series, more regular series or more tallies. Nothing moves, and no result changes."""

from tensorly_stream._compiled.state import is_oversized
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.limits import MAX_REGULAR, MAX_SERIES
from tensorly_stream.monitoring.copies import lengthened, with_slots
from tensorly_stream.monitoring.learner import FIRST_TALLIES, Learner, Log, Workspace, study
from tensorly_stream.monitoring.scorer import Scorer
from tensorly_stream.monitoring.series import Series

# Places that are not used yet cost little, as their memory is not touched.
_SERIES_GROWTH = 4
# The levels of a slot take about as much memory as this many tallies, and each bin of its season as two.
_TALLIES_PER_SLOT = 48


def learn(learner: Learner, log: Log, stop: int, until: int) -> None:
    """Teach a learner the first `stop` tallies of a sorted log, and the silence up to a step."""
    learner.cursor = 0
    learner.stop = stop
    learner.until = until
    while not study(learner, log):
        add_slots(learner)


def add_slots(learner: Learner) -> None:
    """Give each track the slots that it has asked for."""
    for name, track in learner.tracks().items():
        if track.n_wanted + 1 >= len(track.regulars):
            setattr(learner, name, with_slots(track, min(2 * (track.n_wanted + 1), MAX_REGULAR)))


def size_in_tallies(learner: Learner) -> int:
    """Return how many tallies take about as much memory as a learner."""
    n_tallies = learner.series.size
    for track in learner.tracks().values():
        n_bins = min(track.n_slots, track.seasons.capacity) * learner.calendar.n_bins
        n_tallies += _TALLIES_PER_SLOT * track.n_slots + 2 * n_bins
    return n_tallies


def fit_log(scorer: Scorer) -> None:
    """Let the log take more memory than a learner, so that copies of that are rare enough to cost little."""
    log = scorer.log
    capacity = len(log.tallies)
    needed = (log.size + scorer.n_active) * 3 // 2 + size_in_tallies(scorer.learner)
    if needed > capacity or is_oversized(needed, capacity):
        log.tallies = lengthened(log.tallies, needed + FIRST_TALLIES, log.size)


def add_series(scorer: Scorer) -> None:
    """Lengthen all that a scorer and its learner keep by series. Other learners catch up when they are copied."""
    series = scorer.series
    size = series.size
    limit = min(_SERIES_GROWTH * series.limit, MAX_SERIES)
    longer = Series.of(series.indices[:size], series.totals[:size], limit)
    workspace = Workspace(limit)
    active = lengthened(scorer.active, limit, scorer.n_active)
    tables = {}
    for name, table in scorer.by_series().items():
        is_unused = name.startswith("late_") and not scorer.n_late_rows
        tables[name] = lengthened(table, limit if len(table) else 0, 0 if is_unused else size)
    shares = [track.shares for track in scorer.learner.tracks().values()]
    share_tables = [lengthened(each.table, limit, size) for each in shares]
    with uninterrupted():
        series.adopt(longer)
        scorer.learner.workspace.adopt(workspace)
        scorer.active = active
        scorer.set_by_series(tables)
        for each, table in zip(shares, share_tables, strict=True):
            each.table = table
