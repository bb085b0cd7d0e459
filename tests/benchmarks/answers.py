"""The calls that read a model, and windows of tables, through each kind of input and beside the line they replace.

    python -m tests.benchmarks.answers [arrays] [tables] [streams] [--sizes 1 10 100]

Cells are ms, the best of three, at sizes that are ten times apart. "peer" is what a user of TensorLy or pandas would
write. `growth` is the largest size's time over that of the one before. Each run draws its data from a fresh seed.
"""

import argparse
import copy
import secrets
import timeit
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import sparse
import tensorly as tl
import xarray as xr
from tensorly.decomposition import parafac
from tensorly.tenalg import khatri_rao

from tensorly_stream import ContinuousCP, IncrementalParafac, metrics, select_rank
from tests.benchmarks.arrays import planted

RANK = 6
TABLES = {
    "pandas": lambda table: table,
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "arrays": lambda table: {name: table[name].to_numpy() for name in table},
}


def best_time(call):
    """Return ms. A slow call is repeated less."""
    first = timeit.timeit(call, number=1)
    return 1e3 * min(timeit.repeat(call, number=1, repeat=3 if first < 0.1 else 1))


def changing(model, method, *args, **options):
    """Return a call that changes a fresh copy of the model each time."""
    copies = [copy.deepcopy(model) for _ in range(4)]
    return lambda: getattr(copies.pop(), method)(*args, **options)


def arrays(size, rng):
    """Samples of 1,000 cells, ten for each unit of size."""
    X = planted((10 * size, 37, 27), RANK, rng)
    is_seen = rng.random(X.shape) < 0.8
    model = IncrementalParafac(RANK, sample_mode=0, random_state=0).fit(X)
    weights, factors = model.decomposition_

    def design():
        return khatri_rao(factors[1:], weights)

    def project():
        return np.linalg.lstsq(design(), tl.unfold(X, 0).T)[0].T

    def project_seen():
        whole = design()
        return [np.linalg.lstsq(whole[seen.ravel()], x[seen])[0] for x, seen in zip(X, is_seen, strict=True)]

    def rebuild(rows):
        return tl.cp_to_tensor((weights, [rows, *factors[1:]]))

    yield "transform", "peer", project
    yield "transform, mask", "peer", project_seen
    yield "score_samples", "peer", lambda: np.linalg.norm(tl.unfold(X - rebuild(project()), 0), axis=1)
    yield "inverse_transform", "peer", partial(rebuild, factors[0])
    yield "inverse_transform", "dense", partial(model.inverse_transform, factors[0])
    yield (
        "select_rank",
        "peer",
        lambda: [parafac(X, rank, random_state=0) for rank in range(RANK - 1, RANK + 2)],
    )
    kinds = {
        "dense": np.asarray,
        "sparse": sparse.COO,
        "sparse, 5%": lambda X: sparse.COO(X * (rng.random(X.shape) < 0.05)),
        "xarray": lambda X: xr.DataArray(X, {"b": np.arange(37) / 2, "c": np.arange(27) / 2}, [*"abc"]),
    }
    for kind, convert in kinds.items():
        given = convert(X)
        model = IncrementalParafac(RANK, sample_mode=0, random_state=0).fit(given)
        sliding = IncrementalParafac(RANK, window=len(X), random_state=0).partial_fit(given, append=0)
        yield "transform", kind, partial(model.transform, given)
        yield "transform, mask", kind, partial(model.transform, given, mask=is_seen)
        yield "score_samples", kind, partial(model.score_samples, given)
        yield "score_samples, mask", kind, partial(model.score_samples, given, mask=is_seen)
        yield "describe", kind, model.describe
        yield "partial_fit", kind, changing(model, "partial_fit", convert(X[:1]), append=0)
        yield "a window's slice", kind, changing(sliding, "partial_fit", convert(X[:1]), append=0)
        yield "select_rank", kind, partial(select_rank, given, range(RANK - 1, RANK + 2), random_state=0)


def purchases(n_rows, n_labels, n_days, rng):
    """Return rows in time order, in which each of a few groups of users has its items."""
    groups = rng.integers(RANK, size=n_rows)
    users, items = (
        groups + RANK * (n_labels // RANK * rng.random(n_rows) ** 3).astype(int) for _ in range(2)
    )
    days = np.sort(rng.random(n_rows)) * n_days
    time = pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D")
    return pd.DataFrame({"user": users, "item": items, "day": days.astype(int), "time": time}).astype(
        {"user": str, "item": str}
    )


def tables(size, rng):
    """A window of ten days, with 10,000 rows and 300 labels a mode for each unit of size."""
    table = purchases(11_000 * size, 300 * size, 11, rng)
    first, last = table[table["day"] < 10], table[table["day"] == 10]
    modes = ["user", "item", "day"]
    model = IncrementalParafac(RANK, modes=modes, window=10, random_state=0).fit(first)
    users = first[["user"]].drop_duplicates()[:100]
    weights, (by_user, by_item, by_day) = model.to_frames()

    def top_ten():
        values = by_user.loc[users["user"]] * weights * by_day.sum() @ by_item.T
        return values.apply(lambda row: row.nlargest(10).index, axis=1)

    def nearest():
        rows = by_item * weights
        return (rows @ rows.iloc[0] / np.linalg.norm(rows, axis=1)).nlargest(11)

    yield "recommend", "peer", top_ten
    yield "similar", "peer", nearest
    yield "similar", "pandas", partial(model.similar, by_item.index[0], "item")
    yield (
        "describe",
        "peer",
        lambda: [frame[r].nlargest(3) for frame in (by_user, by_item, by_day) for r in frame],
    )
    yield "describe", "pandas", model.describe
    yield "a window's day", "peer", lambda: table[table["day"] > 0].groupby(modes).size()  # Before any fit.
    for kind, convert in TABLES.items():
        yield "recommend", kind, partial(model.recommend, convert(users), "item")
        yield (
            "recommend, exclude",
            kind,
            partial(model.recommend, convert(users), "item", exclude=convert(first[modes[:2]])),
        )
        yield "a window's day", kind, changing(model, "partial_fit", convert(last))
        yield "score_samples", kind, partial(model.score_samples, convert(last), "day")


def streams(size, rng):
    """Two years of 60 labels a mode, with 10,000 rows for each unit of size."""
    table = purchases(10_000 * size, 60, 730, rng).drop(columns="day")
    modes = ["user", "item"]

    def new(period="7D", **options):
        return ContinuousCP(RANK, period=period, modes=modes, random_state=0, **options)

    model = new().partial_fit(table)
    yield "history", "pandas", model.history
    yield "incidents", "pandas", model.incidents
    yield "describe", "pandas", model.describe
    yield "recommend", "pandas", partial(model.recommend, table[["user"]][:100], "item")
    yield "similar", "pandas", partial(model.similar, "0", "item")
    yield "by month", "peer", lambda: table.groupby([*modes, pd.Grouper(key="time", freq="MS")]).size()
    for kind, convert in TABLES.items():
        given = convert(table)
        yield "by 30 days", kind, lambda given=given: new("30D").partial_fit(given)
        yield "by month", kind, lambda given=given: new("1 month").partial_fit(given)
        yield (
            "by month, monitor=False",
            kind,
            lambda given=given: new("1 month", monitor=False).partial_fit(given),
        )
        yield "backtest", kind, partial(metrics.backtest, new(), given, 2)


def main() -> None:
    jobs = {job.__name__: job for job in (arrays, tables, streams)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10, 100])
    parser.add_argument("--skip", nargs="+", default=[], help="calls to leave out")
    args = parser.parse_args()
    seed = secrets.randbelow(10**6)
    print("seed", seed)
    for name in args.jobs:
        rng = np.random.default_rng(seed)
        times = {
            size: {
                (call, kind): best_time(run)
                for call, kind, run in jobs[name](size, rng)
                if call not in args.skip
            }
            for size in args.sizes
        }
        table = pd.DataFrame(times).sort_index()
        table["growth"] = table.iloc[:, -1] / table.iloc[:, -2:].iloc[:, 0]
        print(table.to_string(float_format="%.2f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
