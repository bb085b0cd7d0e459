"""What the scorer keeps of a series while a step is open."""

from tensorly_stream._compiled.state import Record


class Visit(Record):
    """A series in the latest step in which it had rows."""

    step: int
    #: Its rows so far, and the sum of their values.
    count: float
    total: float
    #: One more than the number of its flag in this step, or 0, and whether it had a flag in the step before.
    flag: int
    was_flagged: int

    # For `rates`.
    #: Its usual count, the stream's count that this would be its share of, and its dispersion.
    usual: float
    reach: float
    dispersion: float
    #: How much of its usual count rests on a single turn of the season. So many more are no excess.
    leeway: float
    #: Its rows that a finer series explains, and those that it has in turn withdrawn from wider ones.
    explained: float
    withdrawn: float
    #: The fraction of the step at its last row, and the part that this is in.
    fraction: float
    part: float
    #: Its rows in that part and in the one before, and the most that two parts have had.
    in_part: float
    in_part_before: float
    burst: float
    #: The share of a step's rows that usually fall in a burst.
    bunching: float

    # For `partners`.
    #: `Share.n_cells` as of this step, which is 0 for a series that has never been learnt from.
    n_cells: float
    #: For a cell: the most that it has surprised one of its labels.
    surprise: float
