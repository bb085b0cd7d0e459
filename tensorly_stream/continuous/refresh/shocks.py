"""Values that dwarf all that the model leaves unexplained, such as a placeholder of 99999 among counts.

Descent takes the components in turn, so each would reach for such a value and lose its own pattern. It therefore gets
a component to itself as it arrives, whose activity then moves with it. No sweep ever finds it unexplained.
`foresee` and `absorb` are compiled as methods of `Refresh`.
"""

from typing import Any

import numpy as np

from tensorly_stream._compiled.jit import inlined, kernel
from tensorly_stream.continuous.refresh.draft import RIDGE
from tensorly_stream.continuous.window.cells import fingerprint
from tensorly_stream.continuous.window.events import ENTERED, Window

# How far a value must stand out. Not a round number, so that counts never tie with it.
_FACTOR = 9.7
# A component is a cell's own if this share of its energy lies there.
_OWN = 0.9


def foresee(solver: Any, window: Window) -> bool:
    """Tell whether the current event, which is not yet in its cells, should go to one component."""
    value = window.change.values[np.uint64(window.first_change)]
    if value * value > _FACTOR * _unexplained(solver) and window.learning:
        solver.is_shocked = _choose(solver, window)[0] >= 0
    return solver.is_shocked != 0


@inlined
def _unexplained(solver: Any) -> float:
    return solver.energy * (solver.draft.ridge * (1.0 / RIDGE))


def absorb(solver: Any, window: Window) -> None:
    """Give the current event to one component, if it still calls for that. No sweep may be under way."""
    draft, change = solver.draft, window.change
    lane, loading = _choose(solver, window)
    if lane < 0:
        solver.is_shocked = 0
        return
    if not loading:
        loading = 1.0
        _dedicate(solver, window, lane)
    for side in range(window.first_change, window.last_change):
        period = change.ids[side, -1]
        activity = max(solver.activity[period, lane] + change.values[side] / loading, draft.solver.lower)
        solver.activity[period, lane] = solver.factors.rows[period, draft.front + lane] = activity
    if window.first_change == ENTERED:
        energy = max(solver.energy + change.values[ENTERED] ** 2, 1e-300)
        draft.ridge *= solver.energy / energy
        solver.energy = draft.energy = energy


@kernel
def _choose(solver: Any, window: Window) -> tuple[int, float]:
    """Return the lane of the cell's own component and its loading there, or a lane to give up and 0, or -1."""
    change, side, draft, system = window.change, window.first_change, solver.draft, solver.system
    value, weakest, least = change.values[side], -1, np.inf
    cell = window.cells.find(change.ids, side, fingerprint(change.ids, side))
    if cell >= 0 and abs(window.cells.entries.values[cell]) > _FACTOR * abs(value):
        return -1, 0.0  # One row of many.
    for lane in solver.scouts.lanes:
        loading, energy = 1.0, 0.0
        for mode in range(change.ids.shape[1] - 1):
            loading *= solver.factors.rows[change.ids[side, mode], draft.front + lane]
        if loading * loading > _OWN * system[lane, lane] > 1e-280:
            return lane, loading
        for period in range(window.n_periods):
            energy += solver.activity[period, lane] ** 2 * system[lane, lane]
        if 1.000001 * max(energy, 1e-9 * value * value) < least:
            weakest, least = lane, max(energy, 1e-9 * value * value)
    if (
        side != ENTERED
        or value < draft.solver.lower
        or not value * value > _FACTOR * (_unexplained(solver) + least)
    ):
        return -1, 0.0
    for period in range(window.n_periods):
        if _FACTOR * abs(solver.factors.value(change, side, solver.activity, period)) > abs(value):
            return -1, 0.0
    return weakest, 0.0


@kernel
def _dedicate(solver: Any, window: Window, lane: int) -> None:
    """Make a published component the cell of the current arrival, with no activity yet."""
    draft, roster = solver.draft, window.roster
    for mode in range(draft.grams.order):
        for place in range(roster.n_live[mode]):
            solver.factors.rows[roster.live[mode, place], draft.front + lane] = 0.0
    draft.plant(window.change, ENTERED, lane, 0.0)
    solver.scouts.kept[0, lane] = 1.0
    solver.recount(window)
    solver.serve(window)
