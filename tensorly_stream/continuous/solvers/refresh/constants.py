"""Every constant of ``refresh``. The manual's page on algorithms says what each is worth."""

#: The pace is ``sqrt(PRICE * (decay + LEAST_DECAY) / cost)``: see `Pace`.
#: It is at most `TOP_PACE` where nothing decays, and twice that from a decay of 1 on.
PRICE = 2500.0
LEAST_DECAY = 0.1
TOP_PACE = 70.0
#: Label rows overshoot by this share of their step where nothing decays, and by half as much at a decay of `CALM`.
OVERSHOOT = 0.5
CALM = 0.5
#: The most work, in row solves, that a sweep does after one event.
SLICE = 400.0
#: Sweeps wait for the end of an instant that is expected to bring this many rows, and more than makes one due.
CROWD = 8
#: The most sweeps that are made up for then.
MOST_OWED = 12.0
#: Passes of coordinate descent over time rows after such a wait, unless one moves them by less than `SETTLED`.
MANY_PASSES = 300
SETTLED = 1e-10
#: Label rows are pulled towards zero by `RIDGE` times the unexplained share of the window, and towards the last
#: sweep by `PULL` times the rest.
RIDGE = 0.05
PULL = 0.02
#: A component's ridge is in inverse proportion to its weight, up to this many times that of an average one.
MOST_RIDGE = 4.0
#: Passes of coordinate descent, over time rows and over non-negative ones.
N_PASSES = 3
#: How far steps may move an entry of a unit column between two sweeps.
TRUST_RADIUS = 0.1
#: Rows are padded to whole vectors, with at least this many lanes to spare for scouts.
LEAST_SCOUTS = 2
#: The rows of the window that compete to be a scout's seed.
N_CANDIDATES = 32
#: A scout must explain this many times what the component that it replaces would be missed by.
MARGIN = 1.1
#: The leading labels of each mode by which a pattern is known again.
N_LABELS = 16
#: Two patterns count as the same from this squared cosine on.
SAME = 0.6
#: A sweep sums by label and period if there are at least so many cells for each such pair, and at most so many pairs.
CELLS_PER_PAIR = 2
MOST_PAIRS = 8192
