"""The rows of the time factor for a reader, with ``absent="missing"``.

A period's row is stale as soon as its cells shift, so one that is read is solved from the cells that it has then. If
those are many, a sample stands for them, and the prior is centred on the row that the last sweep found from all of
them. What the sample says little about, such as a pattern on a few labels, then stays as that sweep left it.
"""

import numpy as np

from tensorly_stream.continuous.solvers.missing.chains import PeriodChains
from tensorly_stream.continuous.window.window import Window
from tensorly_stream.models.groups import UNWEIGHTED, RowGroups
from tensorly_stream.models.missing.fit import placed
from tensorly_stream.models.missing.posterior import Posterior
from tensorly_stream.models.missing.sums import group_sums

# A sample has up to this many cells for each lane, and at least half as many. That adds at most 2% to the expected
# squared error. It has more as long as the rows that those send have no more than `_SAMPLE_NUMBERS` in all.
_CELLS_PER_LANE = 100
_SAMPLE_NUMBERS = 2**19


def solved_periods(
    window: Window, chains: PeriodChains, posterior: Posterior, is_known: np.ndarray, periods: np.ndarray
) -> np.ndarray:
    """Return the rows of some periods, in all lanes. `is_known` tells which periods the last sweep has solved."""
    time = len(posterior.holds) - 1
    n_most = max(_CELLS_PER_LANE * posterior.n_lanes, _SAMPLE_NUMBERS // (time * posterior.sent.shape[1]))
    samples = [chains.sample(period, n_most) for period in periods]
    sizes = [*map(len, samples)]
    chosen = np.concatenate(samples)
    cells = window.cells
    groups = RowGroups(
        rows=periods,
        starts=np.cumsum([0, *sizes], dtype=np.int64),
        ids=np.ascontiguousarray(cells.entries.ids.take(chosen, axis=0)[:, :-1]),
        values=cells.entries.values[chosen] / cells.books["n_rows"][chosen],
        weights=UNWEIGHTED,
    )
    anchors = np.full(len(periods), posterior.priors.centres[time, posterior.lead])
    sums = group_sums(posterior.means.shape[1], groups, posterior.sent, anchors)

    rows = np.empty((len(periods), posterior.means.shape[1]))
    has_centre = (is_known[periods] > 0) & (chains.sizes(periods) > sizes)
    if not has_centre.all():
        rows[~has_centre] = placed(posterior, time, sums[~has_centre], anchors[~has_centre])
    for at in np.flatnonzero(has_centre):
        rows[at] = placed(posterior, time, sums[[at]], anchors[[at]], posterior.means[periods[at]])
    return rows
