"""How many rows the whole stream has in a step."""

import numpy as np

from tensorly_stream._compiled.state import Floats, Ints, Matrix, State, compiled
from tensorly_stream.continuous.scoring import moments, track
from tensorly_stream.continuous.scoring.calendar import Calendar
from tensorly_stream.continuous.scoring.constants import OUTAGE_ROWS
from tensorly_stream.continuous.scoring.track import (
    FAR,
    HIGH,
    MEAN,
    NEAR,
    RAW,
    WEIGHT,
    learn,
    predict,
    stand_in,
    teach_slot,
)

# In place of a slot's RAW count: it last came round during an outage.
_SILENT = -1.0


class Volume(State):
    """A track of the rows per step, which tells an outage from a quiet time.

    `missed` is the fewest rows that were due in the present silence, `silence` its length in steps, and `run`
    the number of latest steps in a row that fell short by more than the limit.
    """

    calendar: Calendar
    memories: Floats
    track: Floats
    means: Matrix
    places: Ints
    missed: float
    silence: float
    run: float

    def __init__(self, calendar: Calendar, memories: np.ndarray) -> None:
        self.calendar, self.memories = calendar, memories
        self.track, self.means = np.zeros(track.WIDTH), np.zeros((calendar.first_slots[-1], track.SLOT_WIDTH))
        self.places = np.zeros(len(calendar.cycles), np.int64)

    @compiled
    def expect(self, moment: np.ndarray) -> None:
        """Predict the step that the calendar has visited."""
        calendar = self.calendar
        for cycle in range(len(self.places)):
            twin = calendar.twin if cycle == calendar.day else -1
            self.places[cycle] = stand_in(self.means, calendar.slots[cycle], twin)
        moment[moments.NEAR] = predict(self.track, self.means, self.places, moment[moments.AHEAD])
        moment[moments.FAR], moment[moments.HIGH] = self.track[FAR], self.track[HIGH]

    @compiled
    def learn(self, count: float, reach: float, weight: float) -> None:
        """Learn from the step just predicted, which stands for `weight` steps.

        `count` has an upper bound already. It is learnt as no further than `reach` below the prediction.
        """
        calendar, means, near = self.calendar, self.means, self.track[NEAR]
        fewest, least = min(near, self.track[FAR]), near - reach * 2.0**self.run
        for cycle in range(len(self.places)):
            slot = means[self.places[cycle]]
            if slot[WEIGHT] > 0:
                fewest, least = min(fewest, slot[MEAN]), min(least, max(slot[RAW], 0.0))
            elif cycle == 0:
                least = 0.0
        self.missed = 0.0 if count else self.missed + weight * fewest
        self.silence = 0.0 if count else self.silence + weight
        if self.missed > OUTAGE_ROWS:
            # A silence that is short for its cycle, and comes again in the next turn, is part of the season.
            for cycle in range(len(self.places)):
                slot = means[calendar.slots[cycle]]
                if self.silence < calendar.cycles[cycle]:
                    is_first = cycle == 0 and means[self.places[0], WEIGHT] == 0
                    if is_first or slot[RAW] == _SILENT or (slot[WEIGHT] > 0 and slot[RAW] == 0):
                        teach_slot(slot, 0.0, 0.0, self.memories[cycle], 1.0)
                    slot[RAW] = _SILENT
            return
        self.run = self.run + 1.0 if count < near - reach else 0.0
        learn(self.track, means, self.places, max(count, least), self.memories[-1], weight)
        for cycle in range(len(self.places)):
            n_steps = min(weight, calendar.cycles[cycle] / calendar.n_slots[cycle])
            teach_slot(means[calendar.slots[cycle]], max(count, least), count, self.memories[cycle], n_steps)
