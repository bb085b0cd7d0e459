"""Placeholders, such as -9999, among a stream's first values, where no limit is known yet to bound them."""

import numpy as np
import pandas as pd

from tensorly_stream.monitoring.constants import FEW, PLACEHOLDER

_MOST_PLACEHOLDERS = 2


def replace_placeholders(tallies: np.ndarray) -> None:
    """Give a cell's two largest tallies its median instead, if their mean is far above any other's but zero."""
    cells = tallies["cell"]
    means = pd.Series(tallies["total"] / tallies["count"]).replace(0.0, np.nan)
    sizes = means.abs()
    ranks = sizes.groupby(cells).rank(method="first", ascending=False)
    others = sizes.where(ranks > _MOST_PLACEHOLDERS).groupby(cells)
    is_placeholder = (sizes > PLACEHOLDER * others.transform("max")) & (others.transform("count") >= FEW)
    medians = means.groupby(cells).transform("median")
    tallies["total"] = np.where(is_placeholder, medians * tallies["count"], tallies["total"])
