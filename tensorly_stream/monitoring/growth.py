"""Larger tables, for more series, more regular series or more tallies. Nothing moves, and no result changes."""

from tensorly_stream._compiled.jit import entry
from tensorly_stream._compiled.state import is_oversized
from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.limits import MAX_REGULAR, MAX_SERIES
from tensorly_stream.monitoring.copies import lengthened, with_slots
from tensorly_stream.monitoring.learner import Learner, Log, Workspace
from tensorly_stream.monitoring.scorer import Scorer
from tensorly_stream.monitoring.series import Series

FIRST_TALLIES = 1024
# Places that are not used yet cost little, as their memory is not touched.
_SERIES_GROWTH = 4
# The levels of a slot take about as much memory as this many tallies, and each bin of its season as two.
_TALLIES_PER_SLOT = 48


def learn(learner: Learner, log: Log, stop: int, until: int) -> None:
    """Teach a learner the first `stop` tallies of a sorted log, and the silence up to a step."""
    learner.cursor = 0
    while not _learn(learner, log, stop, until):
        add_slots(learner)


@entry
def _learn(learner: Learner, log: Log, stop: int, until: int) -> bool:
    return learner.learn(log, stop, until)


def add_slots(learner: Learner) -> None:
    """Give each track the slots that it has asked for."""
    for name, track in learner.tracks().items():
        if track.n_wanted + 1 >= len(track.regulars):
            setattr(learner, name, with_slots(track, min(2 * (track.n_wanted + 1), MAX_REGULAR)))


def add_tallies(scorer: Scorer) -> None:
    """Let the log take about as much memory as a learner. Copies of that are then rare enough to cost little."""
    log = scorer.log
    needed = (log.size + scorer.n_active) * 3 // 2 + scorer.series.size
    for track in scorer.learner.tracks().values():
        n_bins = min(track.n_slots, track.seasons.capacity) * scorer.calendar.n_bins
        needed += _TALLIES_PER_SLOT * track.n_slots + 2 * n_bins
    if needed > len(log.tallies) or is_oversized(needed, len(log.tallies)):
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
