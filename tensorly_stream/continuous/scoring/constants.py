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
PATIENCE_STEPS, PATIENCE_TURNS = 6.0, 1 / 28
#: A step that is flagged counts for this many in its own series' scatter.
FLAGGED_WEIGHT = 0.25
#: The bound is never further out than this many standard deviations, however heavy the tails.
WIDEST_LIMIT = 8.0
#: The tails of counts grow heavier until each kind of series takes only this share of cells past `LIMIT`. A step
#: without any takes `TAIL_STEP` off the sum of a tail and `LEAST_TAIL`, and none adds more than twice that.
TAIL_SHARE, TAIL_STEP, LEAST_TAIL = 0.002, 0.15, 0.05
#: The tail of the size of a single clump of rows.
CLUMP_TAIL = 0.3
#: The tails of values are measured beyond this many standard deviations, where a normal distribution has
#: `NORMAL_SHARE` of its values, at a mean log ratio of `NORMAL_EXCESS`. None counts as more than `LARGEST_EXCESS`.
TAIL_START, NORMAL_SHARE, NORMAL_EXCESS, LARGEST_EXCESS = 2.0, 0.0455, 0.16, 1.2
#: The tail of values for each unit of that log ratio above a normal's.
TAIL_SLOPE = 0.7
#: Values behind a cell's tail, and how many of them the tail of all cells counts for.
TAIL_MEMORY, TAIL_PRIOR = 1000.0, 100.0
#: Until the stream has shown its tail, that is taken to be heavier by this over the number of its values.
TAIL_DOUBT = 10.0
#: A silence in which this many rows were due is an outage, and teaches no level.
OUTAGE_ROWS = 10.0
#: A series' recent level is trusted outright beyond this many standard deviations from its usual one.
SIGNIFICANT = 3.0
#: A count that far from its usual one is an episode, until that is so in this share of the longest cycle, or of
#: this many steps. Then it is the new level.
EPISODE_SHARE, EPISODE_STEPS = 0.3, 24.0
#: A series has joined the stream once the odds against its absence before being chance have a log above this.
JOIN_EVIDENCE = 16.0

# Floors.
#: Batches of rows a step that even a cell never seen before may have.
LEAST_RATE = 0.1
#: Values are taken to have a spread of at least this share of their size, or else of their finest step so far.
FLAT_SPREAD = 0.05
#: Differences below this share of a value are rounding.
ROUNDING = 1e-9
#: The noise of a track that is never negative follows its season, down to this share of its level.
LEAST_SEASON = 0.1
#: A series is taken to be on time unless more than this share of its rows are late.
LEAST_LATE = 0.01
#: No source of a forecast gets all the trust, and the trust that it starts with has this much information.
MOST_TRUST, TRUST_PRIOR = 0.98, 20.0

# Resolutions.
#: The most visits of one step from which trust is learnt.
TRUST_SAMPLE = 512
#: A burst is measured over two of this many parts of a step.
BURST_PARTS = 10
BURST_SPAN = 2 / BURST_PARTS
#: Bins of the histogram of where in a step rows fall, and the rows that it remembers.
POSITION_BINS, POSITION_MEMORY = 64, 20_000.0
#: The most slots in a cycle, and the most bins in one of the low-rank part's time modes.
MOST_SLOTS, MOST_BINS = 2016, 24
#: Rows that the low-rank part's priors count for, in a label and in a bin.
LABEL_PRIOR, BIN_PRIOR = 8.0, 20.0
#: A series or a slot whose faded count is below this is dropped when its table is full.
NEGLIGIBLE = 0.05
