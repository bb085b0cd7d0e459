"""The warnings about rows that do not enter."""

from tensorly_stream._core.checks import show, warn
from tensorly_stream._inputs.times import Timeline
from tensorly_stream.events.clock import Time
from tensorly_stream.events.intake import Row


def warn_held(timeline: Timeline, earliest: Row, n_rows: int, clock: Time) -> None:
    others = f", and {n_rows - 1:,} more" if n_rows > 1 else ""
    warn(
        f"Holding the row {_name(timeline, earliest)}, which is far ahead of the stream at {timeline.time(*clock)}"
        f"{others}; see n_held_. A held row enters when the clock gets there. If the gap is real, call advance_to."
    )


def warn_too_late(timeline: Timeline, latest: Row, n_rows: int, clock: Time) -> None:
    warn(
        f"Dropped {n_rows:,} row(s) older than the whole window, which ends at {timeline.time(*clock)}; see "
        f"n_dropped_. The latest is {_name(timeline, latest)}."
    )


def warn_behind(timeline: Timeline, earliest: Row, n_rows: int, start: Time) -> None:
    warn(
        f"Dropped {n_rows:,} row(s) far behind the rest, which begin at {timeline.time(*start)}. "
        f"The earliest is {_name(timeline, earliest)}."
    )


def _name(timeline: Timeline, row: Row) -> str:
    return f"{show(row.labels)} at {timeline.time(*row.time)}"
