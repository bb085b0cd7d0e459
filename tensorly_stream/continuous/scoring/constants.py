"""Every constant of the predictive model. One set serves all streams."""

# Memories. A faded mean with memory m gives its latest observation a weight of 1 / m.
#: Turns of the longest cycle that the model remembers, and the least that this amounts to in steps.
MEMORY_TURNS, MEMORY_STEPS = 4.0, 50.0
#: Turns of a shorter cycle that one of its slots remembers.
SHORT_TURNS = 8.0
#: Steps over which a series' recent level is measured.
RECENT_STEPS = 12.0
#: Observations over which a track's three recent levels are measured.
RECENT_MEMORIES = (48.0, 6.0, 1.4)
#: A recent level is expected to last this many times its memory.
PERSISTENCE = 3.0
#: Observations behind a track's spread, and behind its weights.
SPREAD_MEMORY, WEIGHT_MEMORY = 100.0, 300.0
#: Observations behind what a pool of series shares, and how many of a series' own that counts for.
POOL_MEMORY, POOL_PRIOR = 2000.0, 3.0

# Robustness.
#: What scores above this is learnt as if it had scored this.
LIMIT = 4.0
#: An excess of rows that goes on is not learnt at all for this many steps, or this share of the longest cycle.
#: From then on, and for values from the start, the bound doubles each time.
PATIENCE_STEPS, PATIENCE_TURNS = 3.0, 1 / 56
#: The bound is never further out than this many standard deviations, however heavy the tails.
WIDEST_LIMIT = 8.0
#: The tails of counts grow heavier until only this share of visits passes `LIMIT`. In a step, a tail changes by at
#: most `TAIL_STEP` of itself and `LEAST_TAIL`.
TAIL_SHARE, TAIL_STEP, LEAST_TAIL = 0.003, 0.15, 0.05
#: The tails of values are measured beyond this many standard deviations, where for a normal distribution the
#: mean log ratio of the excess is `NORMAL_EXCESS`. No excess counts as more than `LARGEST_EXCESS`.
TAIL_START, NORMAL_EXCESS, LARGEST_EXCESS = 2.0, 0.16, 1.2
#: Excesses behind that mean, and how many normal ones it starts from.
TAIL_MEMORY, TAIL_PRIOR = 50.0, 5.0
#: A silence in which this many rows were due is an outage, and teaches no level.
OUTAGE_ROWS = 10.0
#: A series' recent level is trusted outright beyond this many standard deviations from its usual one.
SIGNIFICANT = 3.0
#: A count that far from its usual one is an episode, until that is so in this share of the longest cycle, or of
#: this many steps. Then it is the new level.
EPISODE_SHARE, EPISODE_STEPS = 0.3, 24.0

# Floors.
#: Batches of rows a step that even a cell never seen before may have.
LEAST_RATE = 0.1
#: A value that has never varied is taken to have a spread of this share of its size.
FLAT_SPREAD = 0.05
#: Differences below this share of a value are rounding.
ROUNDING = 1e-9
#: The noise of a track that is never negative follows its season, down to this share of its level.
LEAST_SEASON = 0.1
#: No source of a forecast gets all the trust, and the trust that it starts with has this much information.
MOST_TRUST, TRUST_PRIOR = 0.98, 100.0

# Resolutions.
#: A burst is measured over two of this many parts of a step.
BURST_PARTS = 10
#: Bins of the histogram of where in a step rows fall, and the rows that it remembers.
POSITION_BINS, POSITION_MEMORY = 64, 20_000.0
#: The most slots in a cycle, and the most bins in one of the low-rank part's time modes.
MOST_SLOTS, MOST_BINS = 2016, 24
#: Rows that the low-rank part's priors count for, in a label and in a bin.
LABEL_PRIOR, BIN_PRIOR = 8.0, 20.0
#: A series or a slot whose faded count is below this is dropped when its table is full.
NEGLIGIBLE = 0.05
