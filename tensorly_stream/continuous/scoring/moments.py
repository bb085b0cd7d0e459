"""A moment is all that series share in one step: the stream's expected rows, and what shares are divided by.

It is a row of numbers, made when the step begins or when a forecast looks ahead to it.
"""

from tensorly_stream._compiled.lanes import LANES
from tensorly_stream._core.limits import MAX_CYCLES

#: Its number among the moments so far, its step, and the steps with rows before it, which are called ticks.
NUMBER, STEP, TICK = range(3)
#: The stream's rows as `Shares` keeps them, the first inverted or 0, and its mean rows a tick.
PER_MASS, RECENT, RATE = range(3, 6)
#: The stream's expected rows, as a track gives them.
NEAR, FAR, HIGH = range(6, 9)
#: How many steps ahead it is, from 1, and the share of a series' recent level that lasts until then.
AHEAD, LASTING = 9, 10
#: For each cycle: the slot, its turns with rows so far, one over its faded rows or 0, and the turn that counts as a
#: precedent or -1. Then one over the rows of the last turn in the longest cycle's slot.
SLOTS, TURNS, PER_SLOT_MASS, PRECEDENTS, PER_TURN_MASS = range(11, 12 + 4 * MAX_CYCLES, MAX_CYCLES)
#: See `Calendar.twin` and `Calendar.wall`.
TWIN, WALL = PER_TURN_MASS + 1, PER_TURN_MASS + 2
#: For each low-rank component: its activity now over its mean, a label's prior, and one over its weight.
ACTIVITY, PRIOR, INVERSE, WIDTH = range(4 * LANES, 8 * LANES, LANES)
