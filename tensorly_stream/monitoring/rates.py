"""Has a series too many rows: in its step so far (a *rate*), or within a short part of that (a *burst*)?

Both are scored by `distribution.surprise`, against the count that is due at the series' usual level. Of that, a burst
is due the share that usually falls in the series' busiest two parts of a step. A row is judged as one of its cell, of
each of its labels and of the stream, and an excess that a finer series explains is withdrawn from the wider ones.
"""

import math
from typing import Annotated

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import inlined
from tensorly_stream._compiled.state import Record, State, compiled, expanded
from tensorly_stream.monitoring.constants import (
    BURST_PARTS,
    FEW,
    LIMIT,
    LITTLE,
    LONGEST_MEMORY,
    POOL_MEMORY,
    TAIL_SHARE,
    TAIL_STEP,
)
from tensorly_stream.monitoring.distribution import clump_tail, surprise, with_tail
from tensorly_stream.monitoring.findings import Finding
from tensorly_stream.monitoring.flags import BURST, RATE
from tensorly_stream.monitoring.series import CELL
from tensorly_stream.monitoring.visits import Visit

#: The share of a step that a burst is measured over.
_BURST_SPAN = 2 / BURST_PARTS


class Bunching(Record):
    """Faded sums of the further rows in a series' busiest two parts of a step, and in the whole step."""

    in_burst: float
    in_step: float


class Tail(Record):
    """The tail that the counts of one kind of series have shown."""

    size: float
    #: The cells that this kind has newly taken past the limit in the open step.
    n_flagged: float


class Rates(State):
    finding: Finding
    #: By series, and by kind.
    bunching: Annotated[np.ndarray, Bunching.table()]
    shared_bunching: Annotated[np.ndarray, Bunching.table()]
    tails: Annotated[np.ndarray, Tail.table()]

    def __init__(self, finding: Finding, n_kinds: int) -> None:
        self.finding = finding
        self.shared_bunching = Bunching.zeros(n_kinds)
        self.tails = Tail.zeros(n_kinds)

    @expanded
    def tail(self, kind: int, n_ticks: int) -> float:
        """Return the tail of a kind's counts, plus the doubt of a history of so few steps with rows."""
        youth = 1.0 / max(n_ticks, 1)
        return self.tails[kind]["size"] + youth + (2.0 * youth) ** 4

    @expanded
    def begin(self, visit: Visit, position: int, kind: int, is_next: bool) -> None:
        """Clear a visit for a new step. A burst may straddle two steps, if this one `is_next` to its last."""
        visit.part = visit.part - BURST_PARTS if is_next else -BURST_PARTS
        visit.explained = visit.withdrawn = visit.burst = 0.0
        shared = self.shared_bunching[kind]
        prior = (shared.in_burst + _BURST_SPAN) / (shared.in_step + 1.0)
        own = self.bunching[position]
        visit.bunching = (own.in_burst + FEW * prior) / (own.in_step + FEW)

    @expanded
    def take(
        self,
        visits: np.ndarray,
        own: Visit,
        totals: np.ndarray,
        fraction: float,
        is_known: bool,
        n_ticks: int,
    ) -> None:
        """Count a row in its cell's visit and in those of its totals. Judge it too, if the cell `is_known`."""
        is_cell_beyond = self.count(own, CELL, fraction, is_known, n_ticks)
        by_cell = _withdraw(own) if is_cell_beyond else 0.0
        by_labels = by_cell
        is_judged = is_known and own.count > own.usual and not is_cell_beyond
        is_label_beyond = False
        for member in range(len(totals)):
            keep_rolled()
            visit = visits[totals[np.uint64(member)]]
            if member == len(totals) - 1:
                visit.explained += by_labels
                self.count(visit, len(self.tails) - 1, fraction, is_judged and not is_label_beyond, n_ticks)
            else:
                visit.explained += by_cell
                if self.count(visit, member + 1, fraction, is_judged, n_ticks):
                    is_label_beyond = True
                    by_labels = max(by_labels, _withdraw(visit))

    @expanded
    def count(self, visit: Visit, kind: int, fraction: float, is_judged: bool, n_ticks: int) -> bool:
        """Count a row in a visit, and score its series' rate and burst. Tell whether those are beyond the limit."""
        part = np.floor(fraction * BURST_PARTS)
        pause = max(fraction - visit.fraction, 0.0) if visit.count else 0.0
        visit.fraction = fraction
        visit.count += 1.0
        if part > visit.part:
            visit.in_part_before = visit.in_part if part == visit.part + 1 else 0.0
            visit.part = part
            visit.in_part = 0.0
        visit.in_part += part == visit.part
        burst = visit.in_part + visit.in_part_before
        visit.burst = max(visit.burst, min(burst, visit.count))
        if not is_judged:
            return False
        # The deviance is below Pearson's, which is quick to rule out.
        bar = min(self.finding.bar(), LIMIT) ** 2
        z = 0.0
        excess = visit.count - visit.explained - visit.usual
        if excess > 0 and excess * excess > bar * visit.dispersion * (visit.usual + LITTLE):
            z = self.judge(visit, kind, RATE, visit.count - visit.explained, visit.usual, n_ticks)
        # A row that comes a while after a burst is less a part of it.
        burst = (burst - visit.explained) * (1.0 - pause * (1.0 / _BURST_SPAN))
        usual = visit.usual * visit.bunching
        excess = burst - usual
        if excess > 1 and excess * excess > bar * (usual + LITTLE * _BURST_SPAN):
            z = max(z, self.judge(visit, kind, BURST, burst, usual, n_ticks))
        return z > LIMIT

    @compiled
    def judge(self, visit: Visit, kind: int, reason: int, count: float, usual: float, n_ticks: int) -> float:
        """Score the rows of a step or of a burst. Return their distance, before any tail is allowed for."""
        dispersion = max(visit.dispersion * math.sqrt((usual + LITTLE) / (visit.usual + LITTLE)), 1.0)
        leeway = visit.leeway * (visit.bunching if reason == BURST else 1.0)
        least = LITTLE * (_BURST_SPAN if reason == BURST else 1.0)
        z = surprise(count, min(usual + leeway, count), dispersion, least)
        if z > self.finding.bar():
            tail = self.tail(kind, n_ticks) + clump_tail(visit.usual, visit.dispersion)
            self.finding.report(with_tail(z, tail), reason, kind, count, usual)
        return z

    @expanded
    def learn_bunching(self, visit: Visit, position: int, kind: int) -> None:
        """Learn from a visit whose step has closed."""
        if visit.count > 1:
            in_burst = (visit.burst - 1.0) / visit.count
            in_step = 1.0 - 1.0 / visit.count
            own = self.bunching[position]
            own.in_burst += in_burst - own.in_burst / LONGEST_MEMORY
            own.in_step += in_step - own.in_step / LONGEST_MEMORY
            shared = self.shared_bunching[kind]
            shared.in_burst += in_burst - shared.in_burst / POOL_MEMORY
            shared.in_step += in_step - shared.in_step / POOL_MEMORY

    @expanded
    def learn_tails(self, n_cells: int) -> None:
        """Move each tail towards flagging `TAIL_SHARE` of the cells that had rows in a step."""
        due = TAIL_SHARE * n_cells
        for tail in self.tails:
            # However many series one attack flags, it is one step's evidence.
            change = TAIL_STEP * min((tail.n_flagged - due) / max(due, 1.0), 2.0)
            tail.size = min(max(tail.size + change * (tail.size + LITTLE / 2), 0.0), 1.0)
            tail.n_flagged = 0.0


@inlined
def _withdraw(visit: Visit) -> float:
    """Return how many more of a visit's rows are in excess than when this was last asked."""
    more = max(visit.count - visit.explained - visit.usual - visit.withdrawn, 0.0)
    visit.withdrawn += more
    return more
