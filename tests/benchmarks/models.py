"""How well ``absent="missing"`` and ``loss="poisson"`` account for held-out data, with default parameters.

python -m tests.benchmarks.models DATA_FOLDER [gaps ratings metro sensors sensor_stream counts count_stream ...]
"""

import argparse
import time
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import tensorly
from tensorly.decomposition import parafac
from tensorly.metrics import congruence_coefficient

from tensorly_stream import ContinuousCP, IncrementalParafac, datasets, sparse_parafac
from tests.benchmarks.streams import N_PERIODS, RANK, Stream, load_stream

COUNTS = "taxi", "email", "bikes", "school"
Lines = Iterator[str]


def rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))


def arrays() -> dict[str, tuple[np.ndarray, int]]:
    """Return TensorLy's data sets and three planted dyes in five samples, each with its usual rank."""
    kinetic = tensorly.datasets.load_kinetic()
    rng = np.random.default_rng(0)
    peaks = [
        np.exp(-(((np.linspace(0, 1, n)[:, None] - rng.uniform(0.1, 0.9, 3)) / 0.15) ** 2)) for n in (60, 30)
    ]
    dyes = np.einsum("ir,jr,kr->ijk", *peaks, np.vstack([np.eye(3), rng.random((2, 3))]))
    return {
        "spectra": (rng.normal(dyes, 0.01 * dyes.std()), 3),
        "IL-2": (np.array(tensorly.datasets.load_IL2data().tensor), 3),
        "COVID": (np.array(tensorly.datasets.load_covid19_serology().tensor), 3),
        "kinetic": (np.where(kinetic.missing_values_position, np.nan, kinetic.tensor), 4),
        "Indian Pines": (np.array(tensorly.datasets.load_indian_pines().tensor, float), 5),
    }


def hidden(X: np.ndarray, share: float, unit: str) -> np.ndarray:
    """Choose a share of the known "cells", or of the "fibres" along the last mode, and at least one."""
    draws = np.random.default_rng(0).random(X.shape if unit == "cells" else (*X.shape[:-1], 1))
    draws = np.where(np.isnan(X), np.inf, draws)
    return draws <= max(share, draws.min())


def held_out_error(cp: tuple, X: np.ndarray, is_hidden: np.ndarray) -> float:
    return float(np.linalg.norm((tensorly.cp_to_tensor(cp) - X)[is_hidden]) / np.linalg.norm(X[is_hidden]))


def gaps(folder: Path, seed: int) -> Lines:
    """The worst held-out error of ten starts, over the median of TensorLy's five. Large arrays are thinned."""
    thinned = {"kinetic": np.s_[..., ::6], "Indian Pines": np.s_[::4, ::4, ::5]}
    for name, (whole, rank) in arrays().items():
        X = whole[thinned.get(name, ...)]
        for share, unit in (0.01, "cells"), (0.3, "cells"), (0.7, "cells"), (0.1, "fibres"), (0.5, "fibres"):
            is_hidden = hidden(X, share, unit)
            is_seen = ~is_hidden & ~np.isnan(X)
            given = np.where(is_seen, X, 0.0)
            for size in rank, 2 * rank:
                starts = range(10 * seed, 10 * seed + 10)
                theirs = [
                    parafac(given, size, mask=1.0 * is_seen, init="random", random_state=s)
                    for s in starts[:5]
                ]
                ours = [sparse_parafac(given, size, mask=is_seen, random_state=s) for s in starts]
                median = np.median([held_out_error(cp, X, is_hidden) for cp in theirs])
                ratios = np.array([held_out_error(cp, X, is_hidden) for cp in ours]) / median
                yield (
                    f"{name}, {share:.0%} of {unit}, rank {size}: median {np.median(ratios):.2f}, "
                    f"worst {ratios.max():.2f}, {(ratios > 1.05).sum()} above 1.05"
                )


def ratings(folder: Path, seed: int) -> Lines:
    """MovieLens as user x film x year, with a random tenth held out."""
    rows = pd.read_parquet(folder / "movielens_latest_small.parquet").assign(year=lambda x: x["time"].dt.year)
    rng = np.random.default_rng(seed)
    is_held = rng.random(len(rows)) < 0.1
    train, test = rows[~is_held], rows[is_held]
    params = {
        "modes": ["userId", "movieId", "year"],
        "value": "value",
        "absent": "missing",
        "random_state": seed,
    }
    yield f"the mean rating: RMSE {rmse(test['value'] - train['value'].mean()):.4f}"
    for rank in 10, 50:
        yield f"rank {rank}: RMSE {-IncrementalParafac(rank, **params).fit(train).score(test):.4f}"
    for order, ordered in ("in time order", train), ("shuffled", train.sample(frac=1, random_state=seed)):
        model = IncrementalParafac(10, **params)
        for first, last in pairwise([0, *np.linspace(5, len(train), 100).astype(int)]):
            model.partial_fit(ordered[first:last])
        yield f"rank 10, grown {order} in 100 batches: RMSE {-model.score(test):.4f}"


def by_day(rows: pd.DataFrame) -> pd.DataFrame:
    times = rows["time"].dt
    return rows.assign(day=times.normalize(), slot=times.hour * 6 + times.minute // 10)


def metro(folder: Path, seed: int) -> Lines:
    """Hangzhou as station x day x slot under the published masks, which take zeros for unknown."""
    rows = by_day(pd.read_parquet(folder / "hangzhou_metro.parquet").query("value > 0"))
    model = IncrementalParafac(
        30, modes=["station", "day", "slot"], value="value", absent="missing", random_state=seed
    )
    for mask in "hidden_cells", "hidden_days":
        yield f"{mask}: RMSE {-model.fit(rows[~rows[mask]]).score(rows[rows[mask]]):.2f}"


def lab(folder: Path, seed: int) -> pd.DataFrame:
    """Return the Intel lab's readings. A fifth of the days of each mote and quantity are hidden.

    A mote is failing if it ever reports over 50 degrees. `unit` is the spread of the others' readings.
    """
    rows = by_day(pd.read_parquet(folder / "intel_lab.parquet").astype({"quantity": str}))
    days = rows.groupby(["mote", "quantity", "day"]).ngroup().to_numpy()
    rows["hidden"] = (np.random.default_rng(seed).random(days.max() + 1) < 0.2)[days]
    is_hot = (rows["quantity"] == "temperature") & (rows["value"] > 50)
    rows["failing"] = is_hot.groupby(rows["mote"]).transform("any")
    rows["broken"] = is_hot.groupby([rows["mote"], rows["day"]]).transform("any")
    return rows.assign(unit=rows["quantity"].map(rows[~rows["failing"]].groupby("quantity")["value"].std()))


def sensors(folder: Path, seed: int, rank: int = 10) -> Lines:
    """The Intel lab as mote x quantity x time. Errors are on sound motes, in standard deviations."""
    rows, modes = lab(folder, seed), ["mote", "quantity", "time"]
    shown = rows[~rows["hidden"]].groupby("quantity")["value"]
    centre, spread = rows["quantity"].map(shown.mean()), rows["quantity"].map(shown.std())
    rows = rows.assign(centre=centre, spread=spread, scaled=(rows["value"] - centre) / spread)
    train, test = rows[~rows["hidden"]], rows[rows["hidden"] & ~rows["failing"]]

    def line(name: str, values: np.ndarray) -> str:
        errors = (test["value"] - values) / test["unit"]
        each = ", ".join(f"{key} {rmse(part):.3f}" for key, part in errors.groupby(test["quantity"]))
        return f"{name}: RMSE {rmse(errors):.3f} ({each})"

    def filled(part: pd.DataFrame, value: str) -> np.ndarray:
        model = IncrementalParafac(rank, modes=modes, value=value, absent="missing", random_state=seed)
        return model.fit(part).predict(test)

    yield line("raw units", filled(train, "value"))
    yield line("scaled", filled(train, "scaled") * test["spread"] + test["centre"])
    yield line("raw units, without the days of failure", filled(train[~train["broken"]], "value"))
    others = test.join(train.groupby(modes[1:])["value"].mean().rename("mean"), on=modes[1:])["mean"]
    yield line("the mean of the other motes", others.fillna(test["centre"]))
    codes = np.array([pd.factorize(rows[mode])[0] for mode in modes])
    X, mask = np.zeros((2, *codes.max(axis=1) + 1))
    X[*codes[:, train.index]], mask[*codes[:, train.index]] = train["scaled"], 1
    dense = parafac(X, rank, mask=mask, init="random", random_state=seed).to_tensor()
    yield line("TensorLy, scaled", dense[*codes[:, test.index]] * test["spread"] + test["centre"])


def sensor_stream(folder: Path, seed: int, rank: int = 10) -> Lines:
    """The lab's hidden readings of the last hour, every seven hours, from a window of two days or of a week."""
    rows, hour = lab(folder, seed), pd.Timedelta("1h")
    train, test = rows[~rows["hidden"]], rows[rows["hidden"] & ~rows["failing"]]
    params = {"modes": ["mote", "quantity"], "value": "value", "absent": "missing", "random_state": seed}
    for period, n_periods in ("10min", 288), ("1h", 168):
        model, errors = ContinuousCP(rank, period, n_periods, **params), []
        ends = pd.date_range(
            rows["time"].min() + n_periods * pd.Timedelta(period), rows["time"].max(), freq="7h"
        )
        for start, end in zip([rows["time"].min() - hour, *ends], ends, strict=False):
            model.partial_fit(train[train["time"].between(start, end, "right")]).advance_to(end)
            window = train[train["time"].between(end - n_periods * pd.Timedelta(period), end, "right")]
            asked = test[test["time"].between(end - hour, end, "right")]
            if len(asked):
                fresh = (
                    ContinuousCP(rank, period, n_periods, n_iter_max=100, **params)
                    .fit(window)
                    .advance_to(end)
                )
                errors.append(
                    [(each.predict(asked) - asked["value"]) / asked["unit"] for each in (model, fresh)]
                )
        streamed, static = map(rmse, np.concatenate(errors, axis=1))
        yield f"{n_periods} x {period}: RMSE {streamed:.3f}, static {static:.3f}, ratio {streamed / static:.2f}"


def gain(cp: tuple, labels: list, train: pd.DataFrame, test: pd.DataFrame) -> float:
    """Return the log-likelihood per held-out row over that of the product of the marginals.

    The model is clipped at zero and mixed with that product in its best proportion. Rows count if `train` has all
    their labels. The tables' columns are the modes.
    """
    test = test[np.all([test[name].isin(train[name]) for name in train], axis=0)]
    base = np.prod([test[name].map(train[name].value_counts(normalize=True)) for name in train], axis=0)
    parts = [
        f[pd.Index(names).get_indexer(test[name])]
        for f, names, name in zip(cp[1], labels, train, strict=True)
    ]
    total = cp[0] @ np.prod([factor.sum(axis=0) for factor in cp[1]], axis=0)
    lifts = np.maximum(np.prod(parts, axis=0) @ cp[0], 0) / total / base
    return max(np.log(share + (1 - share) * lifts).mean() for share in np.geomspace(1e-4, 1, 40))


def split(stream: Stream, seed: int, periods: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Hold out a random fifth of the rows of the first `periods`."""
    rows = stream.between(0, periods)
    is_held = np.random.default_rng(seed).random(len(rows)) < 0.2
    return rows[~is_held], rows[is_held]


def window_gain(model: ContinuousCP, train: pd.DataFrame, test: pd.DataFrame) -> float:
    def cells(rows: pd.DataFrame) -> pd.DataFrame:
        ages = (model.time_ - rows["time"]) // model.period
        return rows[model.modes].assign(period=N_PERIODS - 1 - ages)[ages.between(0, N_PERIODS - 1)]

    return gain(model.decomposition_, [*model.labels_, range(N_PERIODS)], cells(train), cells(test))


def counts(folder: Path, seed: int) -> Lines:
    """The first window of each stream."""
    for name in COUNTS:
        stream = load_stream(name, folder)
        train, test = split(stream, seed, N_PERIODS)
        params = {**stream.params, "random_state": seed, "n_iter_max": 100}
        models = ContinuousCP(loss="poisson", **params), ContinuousCP(non_negative=True, **params)
        poisson, squared = (window_gain(model.fit(train), train, test) for model in models)
        yield f"{name}: gain {poisson:.3f}; non-negative squared error {squared:.3f}"


def count_stream(folder: Path, seed: int) -> Lines:
    """Each stream from a cold start, against fresh fits of eight of its windows."""
    for name in COUNTS:
        stream = load_stream(name, folder)
        train, test = split(stream, seed, 6 * N_PERIODS)
        params = {**stream.params, "loss": "poisson", "random_state": seed}
        model, gains = ContinuousCP(**params), []
        ends = np.linspace(0, len(train), 10).astype(int)[2:]
        for start, end in zip([0, *ends], ends, strict=False):
            now = train["time"].iloc[end - 1]
            window = train[:end][train["time"][:end] > now - N_PERIODS * stream.period]
            # Rows after the first night may still be held, and both models must have the same window.
            model.partial_fit(train[start:end]).advance_to(now)
            refitted = ContinuousCP(n_iter_max=100, **params).fit(window)
            gains.append([window_gain(each, window, test) for each in (model, refitted)])
        streamed, fresh = np.mean(gains, axis=0)
        yield f"{name}: gain {streamed:.3f}, fresh {fresh:.3f}, share {streamed / fresh:.3f}"


def count_growth(folder: Path, seed: int) -> Lines:
    """Each stream in up to 26 batches, a week each (school: an hour), against a fit of them all."""
    for name in COUNTS:
        stream = load_stream(name, folder)
        step = pd.Timedelta("1h" if name == "school" else "7D")
        train, test = (
            rows[stream.modes].assign(step=(rows["time"] - stream.start) // step)
            for rows in split(stream, seed, 300)
        )
        batches = [batch for _, batch in islice(train.groupby("step"), 26)]
        train, params = pd.concat(batches), {"modes": list(train), "loss": "poisson", "random_state": seed}
        models = IncrementalParafac(RANK, **params), IncrementalParafac(RANK, **params).fit(train)
        for batch in batches:
            models[0].partial_fit(batch)
        grown, full = (gain(model.decomposition_, model.labels_, train, test) for model in models)
        yield f"{name}: gain {grown:.3f}, full {full:.3f}, share {grown / full:.3f}"


def planted(folder: Path, seed: int) -> Lines:
    """The mean congruence with ten planted components, over ten tensors."""
    matches = []
    for draw in range(10 * seed, 10 * seed + 10):
        rows, factors = datasets.make_stream(
            20_000, (200, 100, 50), 10, random_state=draw, return_factors=True
        )
        X = np.zeros((200, 100, 50))
        np.add.at(X, tuple(rows.iloc[:, :3].to_numpy().T), 1)
        found = sparse_parafac(X, 10, loss="poisson", random_state=draw).factors
        matches.append(congruence_coefficient(factors, list(found))[0])
    yield f"match {np.mean(matches):.3f} on average, {min(matches):.3f} at least"


def main() -> None:
    parts = gaps, ratings, metro, sensors, sensor_stream, counts, count_stream, count_growth, planted
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=[part.__name__ for part in parts])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args()
    for name in args.parts:
        for seed in args.seeds:
            start = time.process_time()
            for line in globals()[name](args.folder, seed):
                print(f"{name}, seed {seed}: {line} [{time.process_time() - start:.1f} s]", flush=True)


if __name__ == "__main__":
    main()
