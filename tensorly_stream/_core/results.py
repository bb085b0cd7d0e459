"""The tables that the estimators return: columns that the user has named, beside those that we name."""

from collections.abc import Hashable, Sequence
from typing import Any

import pandas as pd

NamedColumns = Sequence[tuple[Hashable, Any]]


def result_table(labels: NamedColumns, results: NamedColumns, at: int = 0) -> pd.DataFrame:
    """Return a table of the `results`, with the columns of `labels` in front of number `at`.

    No name stands twice. Results keep theirs, so a mode that is called ``score`` becomes ``score_``.
    """
    reserved = {name for name, _ in results}
    taken = reserved | {name for name, _ in labels}
    renamed = []
    for name, column in labels:
        if name in reserved:
            while name in taken:
                name = f"{name}_"
            taken.add(name)
        renamed.append((name, column))
    names, columns = zip(*results[:at], *renamed, *results[at:], strict=True)
    table = pd.DataFrame(dict(enumerate(columns)), copy=False)
    table.columns = pd.Index(names, tupleize_cols=False)
    return table
