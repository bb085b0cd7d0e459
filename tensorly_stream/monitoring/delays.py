"""Labels whose rows always come late, as those of a source that reports days after the others.

Such a label's latest steps are not empty, but unknown. So its cells are forecast from what had been learnt before
those steps, and their absence there is no incident.
"""

from typing import NamedTuple

import numpy as np

from tensorly_stream._compiled.jit import inlined
from tensorly_stream._compiled.state import Record
from tensorly_stream.monitoring.constants import FEW
from tensorly_stream.monitoring.series import Series
from tensorly_stream.monitoring.visits import Visit


class Delay(Record):
    """A label's *deliveries*: the open steps, in a row, in which its newest rows came late."""

    n_deliveries: int
    #: The open step at the latest delivery, and the step of its newest row.
    open_step: int
    newest_step: int


class Overdue(NamedTuple):
    """What has yet to come."""

    #: The first step that may be incomplete.
    step: int
    #: By series: whether it is a cell of a late label, or a total that has such a cell.
    is_affected: np.ndarray


@inlined
def note_late_step(own: Delay, on_time: Visit, step: int, open_step: int) -> None:
    """Note that a label has late rows for a step. `on_time` is its latest visit that was not late."""
    if on_time.count and on_time.step > own.newest_step:
        own.n_deliveries = 0
    is_newest = (step > own.newest_step or not own.n_deliveries) and (
        step > on_time.step or not on_time.count
    )
    if is_newest:
        own.n_deliveries += open_step != own.open_step or not own.n_deliveries
        own.open_step = open_step
        own.newest_step = step


def overdue(series: Series, delays: np.ndarray, visits: np.ndarray, first_step: int) -> Overdue | None:
    """Return what is overdue, if anything is. Rows before `first_step` can no longer come."""
    labels = np.flatnonzero(delays["n_deliveries"][: series.size] >= FEW)
    newest = delays["newest_step"][labels]
    has_caught_up = (visits["count"][labels] > 0) & (visits["step"][labels] > newest)
    is_late = ~has_caught_up & (newest >= first_step)
    if not is_late.any():
        return None
    is_affected = np.zeros(series.size, bool)
    is_affected[labels[is_late]] = True
    cells = series.cells()
    cells = cells[is_affected[cells] | is_affected[series.totals[cells]].any(axis=1)]
    is_affected[cells] = is_affected[series.totals[cells]] = True
    return Overdue(int(newest[is_late].min()), is_affected)
