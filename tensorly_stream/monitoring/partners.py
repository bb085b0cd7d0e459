"""Do a label's rows go to its usual partners? A *partner* is one of its cells.

A partner's *popularity* is what its other labels suggest, by their shares of the stream. Its *chance* is its share of
all the partners that this label has had, step by step, shrunk to its popularity. Its surprise is the evidence that
the row is anybody's rather than this label's, and a little more if the partner is rare for everybody:

    surprise = POPULARITY_POWER * log(popularity) - log(chance).

It counts at its 1st, 3rd, 7th and 15th row, so more rows than usual bring little more surprise. With the label's usual
surprise for each such count, and its usual variance, the label's distance is

    z = sum(surprise - usual) / sqrt(variance * partners).

The variance is learnt from the upper side alone, as partners that are more usual than expected say nothing of it.
"""

import math
from typing import Annotated

import numpy as np

from tensorly_stream._compiled.hints import keep_rolled
from tensorly_stream._compiled.jit import inlined, signed
from tensorly_stream._compiled.state import Record, State, compiled, expanded
from tensorly_stream.monitoring.constants import (
    FEW,
    LIMIT,
    LITTLE,
    LONGEST_MEMORY,
    MIX_PRIOR,
    POOL_MEMORY,
    POPULARITY_POWER,
)
from tensorly_stream.monitoring.distribution import excess_of, tail_from, with_tail
from tensorly_stream.monitoring.findings import Finding
from tensorly_stream.monitoring.flags import MIX
from tensorly_stream.monitoring.visits import Visit

_LAST_COUNTED_ROW = 15


class Mix(Record):
    """A label's partners, or those of all labels of a mode."""

    #: In its latest step: its partners, how often they counted, and their surprise over the usual.
    n_partners: float
    n_counted: float
    surprise: float
    #: Those of the step before, if the label had rows then.
    n_partners_before: float
    surprise_before: float
    #: Its usual surprise and the variance, as they stood for its latest step.
    usual: float
    variance: float
    #: Faded sums over its steps: of 1, of the mean surprise, and of ``2 * max(z, 0) ** 2 * variance``.
    n_steps: float
    surprises: float
    squares: float
    #: For all labels: the mean of `excess_of` over their partners, who are flagged together, and the number of those.
    excess: float
    n_excesses: float


class Partners(State):
    finding: Finding
    #: By series, of which only labels have any, and by kind.
    mixes: Annotated[np.ndarray, Mix.table()]
    shared_mixes: Annotated[np.ndarray, Mix.table()]

    def __init__(self, finding: Finding, n_kinds: int) -> None:
        self.finding = finding
        self.shared_mixes = Mix.zeros(n_kinds)

    @expanded
    def tail(self, kind: int, n_ticks: int) -> float:
        """Return the tail of a mode's labels, plus the doubt of a history of so few steps with rows."""
        youth = FEW / max(n_ticks, 1)
        return tail_from(self.shared_mixes[kind]["excess"]) + youth + youth**4

    @expanded
    def begin(self, label: int, kind: int, is_next: bool) -> None:
        """Clear a label's mix for a new step, which may be the next after its last."""
        own = self.mixes[label]
        shared = self.shared_mixes[kind]
        own.n_partners_before = own.n_partners * is_next
        own.surprise_before = own.surprise * is_next
        own.n_partners = own.n_counted = own.surprise = 0.0
        prior = MIX_PRIOR / max(shared.n_steps, 1.0)
        own.usual = (own.surprises + prior * shared.surprises) / (own.n_steps + MIX_PRIOR)
        own.variance = max((own.squares + prior * shared.squares) / (own.n_steps + MIX_PRIOR), 1.0)

    @expanded
    def take(self, visits: np.ndarray, own: Visit, labels: np.ndarray, n_ticks: int) -> None:
        """Tell a cell's labels of its latest row. If the cell is strange to one, score their partners so far."""
        n_rows = signed(own.count)
        if n_rows <= _LAST_COUNTED_ROW and n_rows & (n_rows + 1) == 0:
            own.surprise = self.meet(visits, own, labels)
        if own.surprise > 1.0:
            self.judge(labels, n_ticks)

    @compiled
    def meet(self, visits: np.ndarray, own: Visit, labels: np.ndarray) -> float:
        """Count a cell's surprise for each of its labels. Return the most that it has over the usual."""
        per_cell = 1.0 / (visits[0].n_cells + 1.0)
        together = 1.0
        for label in labels:
            keep_rolled()
            together *= (visits[label].n_cells + FEW * LITTLE) * per_cell
        most = 0.0
        for label in labels:
            keep_rolled()
            n_cells = visits[label].n_cells
            popularity = together / ((n_cells + FEW * LITTLE) * per_cell)
            chance = (own.n_cells + MIX_PRIOR * popularity) / (n_cells + MIX_PRIOR)
            mix = self.mixes[label]
            mix.n_partners += own.count == 1
            mix.n_counted += 1.0
            surprise = POPULARITY_POWER * math.log(popularity) - math.log(chance) - mix.usual
            surprise = min(surprise, LIMIT * math.sqrt(mix.variance))
            mix.surprise += surprise
            most = max(most, surprise)
        return most

    @compiled
    def judge(self, labels: np.ndarray, n_ticks: int) -> None:
        for mode in range(len(labels)):
            keep_rolled()
            mix = self.mixes[labels[mode]]
            z = _distance(mix)
            if z > self.finding.bar():
                usual = mix.usual * mix.n_counted
                score = with_tail(z, self.tail(1 + mode, n_ticks))
                self.finding.report(score, MIX, 1 + mode, usual + mix.surprise, usual)

    @expanded
    def learn(self, label: int, kind: int) -> None:
        """Learn from a label's step, as if it was no further off than the limit."""
        own = self.mixes[label]
        if not own.n_partners:
            return
        shared = self.shared_mixes[kind]
        z = _distance(own)
        bounded = min(z, LIMIT) * math.sqrt(own.variance)
        mean = own.usual + bounded * math.sqrt(own.n_partners) / own.n_counted
        for sums, memory in (own, LONGEST_MEMORY / 2), (shared, POOL_MEMORY):
            sums.n_steps += 1.0 - sums.n_steps / memory
            sums.surprises += mean - sums.surprises / memory
            sums.squares += 2.0 * max(bounded, 0.0) ** 2 - sums.squares / memory
        shared.n_excesses += own.n_partners - shared.n_excesses / POOL_MEMORY
        shared.excess += (excess_of(z) - shared.excess) * own.n_partners / shared.n_excesses


@inlined
def _distance(own: Mix) -> float:
    return own.surprise / math.sqrt(own.variance * max(own.n_partners, 1.0))
