"""Every constant of the predictive model. One set serves all streams.

A faded mean with memory m gives its latest observation a weight of about 1 / m.
"""

# Memories.
#: The shortest memory of a level, in steps.
SHORTEST_MEMORY = 0.25
#: The longest is this many steps, or `TURNS` cycles. The shares of thin series have half of it.
LONGEST_MEMORY = 100.0
#: The observations behind what a pool of series shares or a tail, and the rows behind what all rows share.
POOL_MEMORY = 900.0
ROW_MEMORY = 27_000.0
#: A young track remembers the errors of this share of its life.
YOUNG_SHARE = 0.25
#: Turns of a cycle that a seasonal index remembers.
TURNS = 6.0
#: A change counts as lasting after this many steps, or a seventh of the season if that is longer.
PATIENCE = 3.0
#: The windows for which a faulty cell's readings are not learnt as its relation to its peers.
FAULT_WINDOWS = 3.0

# Mixing.
#: Levels are judged at these horizons: each forecast is held for up to so many steps.
SPANS = (1.0, 8.0, 48.0, 288.0)
#: The weight of a level falls with its squared error to the power of two to this.
STEEPNESS = 4
#: The share of a trend that is left after a step.
DAMPING = 0.98
#: What the pool of a series has shown counts for this many of its own observations.
PRIOR = 30.0
#: The fewest observations that show anything. A first guess counts for as many.
FEW = 3.0
#: What all labels of a mode have shown counts for this many of one label's partners, or of its steps.
MIX_PRIOR = 10.0
#: A label's partners are compared with those of a stranger, who chooses by popularity to this power.
POPULARITY_POWER = 0.9

# Robustness.
#: What is further off than this many standard deviations is learnt as if it were that far.
LIMIT = 4.0
#: A cell that is this many standard deviations from most of its peers implies nothing for others.
SUSPECT = 8.0
#: What is beyond the limit raises a variance by at most this share.
FLAGGED_GROWTH = 0.25
#: Where no limit is known yet, an amount this many times any other is a placeholder, such as -9999.
PLACEHOLDER = 10.0
#: Deviations below this many standard deviations are no evidence of a lasting change.
DRIFT = 1.0
#: A long silence in which this many rows were due is an outage.
OUTAGE_ROWS = 16.0
#: The score above which something is an incident.
ALARM = 5.0
#: The tails of counts grow until only this share of cells with rows score above `LIMIT`, by this share at a time.
TAIL_SHARE = 0.002
TAIL_STEP = 0.15
#: The tail of values is this multiple of their mean log ratio to ``LIMIT - 1`` standard deviations, where above it.
TAIL_SLOPE = 35.0
#: That multiple for a cell's distance from its peers, and the readings after which half of the doubt about it is left.
PEERS_TAIL_SLOPE = 15.0
PEERS_DOUBT = 10.0

# Floors.
#: A share that is too small to matter: the quietest season adds noise as if it had this share of the level, and a
#: cell that was never seen may have this many rows.
LITTLE = 0.1
#: Values that have never varied are taken to have a spread of this share of their size.
FLAT_SPREAD = 0.05
#: Differences below this share of a number are rounding.
SLACK = 1e-9

# Resolutions.
#: A series with rows in fewer than one of this many steps is always thin.
LONGEST_GAP = 32.0
#: A burst is measured over two of this many parts of a step.
BURST_PARTS = 10
