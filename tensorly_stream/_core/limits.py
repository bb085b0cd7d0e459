"""The stated limits. They lie above real use, and turn a slip of the hand into a quick error."""

MAX_RANK = 512
MAX_PERIODS = 10_000
MAX_MODES = 16
#: Rows of one mode, whether labels or indices.
MAX_LABELS = 200_000_000
#: Bytes of one set of factor matrices.
MAX_FACTOR_BYTES = 16 * 2**30
#: Bytes of a window that is handed out as a dense array.
MAX_DENSE_BYTES = 4 * 2**30
#: Cells of a sparse tensor whose mask makes its zeros observations, each of which is then stored.
MAX_IMPLIED_CELLS = 50_000_000
#: Sums of squares of values up to this magnitude stay finite.
MAX_VALUE = 1e100
#: Sums of squares stay above zero if the largest value has at least this magnitude.
MIN_SCALE = 1e-100
#: The `effort` and `n_samples` of ContinuousCP.
MIN_EFFORT = 0.1
MAX_EFFORT = 100
MAX_SAMPLES = 100_000
#: Rows that are held ahead of the clock. A source with a wrong clock must not fill the memory.
MAX_HELD = 100_000
#: Rows of `ContinuousCP.history`, unless two windows have more.
MAX_HISTORY = 20_000
#: Cycles in the `season` of ContinuousCP.
MAX_CYCLES = 3
#: Bins that one cycle is divided into.
MAX_CYCLE_BINS = 2016
#: Series that have levels of their own, and the bins of all their seasons.
MAX_REGULAR = 2**17
MAX_SEASON_BINS = 2**21
#: Cells that are judged by their peers.
MAX_PEER_CELLS = 4096
#: Flags that are kept for `incidents`, of each source.
MAX_FLAGS = 4096
#: Cells and labels' totals that forecasts and scores remember. The weakest go first.
MAX_SERIES = 2**19
#: Periods ahead, and rows, of one forecast.
MAX_HORIZON = 100_000
MAX_FORECAST_ROWS = 100_000_000
