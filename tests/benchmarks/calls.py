"""Time every public call, varying one thing at a time.

    python -m tests.benchmarks.calls AXIS [--values ...] [--calls ...] [--rows N] [--labels N] ...

AXIS is kind, tensor, model, rows, labels, size, modes or rank. `batches` compares small batches with one large one,
`update` does so for single rows, and `alternatives` compares with other libraries.
Each run generates its inputs from a fresh seed, which it prints.
"""

import argparse
import copy
import secrets
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import sparse

from tensorly_stream import ContinuousCP, IncrementalParafac, datasets, load, metrics, sparse_parafac
from tests.benchmarks import alternatives

# Rows per period of a stream, and rows that a model has seen before it is timed.
RATE, HISTORY = 2000, 24_000
# Sweeps of a static fit; a fixed number, so that all inputs get the same work.
SWEEPS = {"n_iter_max": 10, "tol": 0}


def _labels_as(dtype):
    return lambda frame: frame.astype(dict.fromkeys(frame.columns[:-2], dtype))


def _integers(frame):
    names = frame.columns[:-2]
    return frame.assign(**{name: frame[name].str[1:].astype("int64[pyarrow]").to_numpy() for name in names})


def _arrays(frame):
    return {name: frame[name].to_numpy(str if name.startswith("mode") else None) for name in frame}


def _torch(tensor):
    import torch

    return torch.from_numpy(tensor.todense())


def _torch_sparse(tensor):
    import torch

    return torch.sparse_coo_tensor(tensor.coords, tensor.data, tensor.shape, check_invariants=True).coalesce()


TABLES = {
    "string": lambda frame: frame,
    # As from read_csv, rows with one label share one Python string; in "unshared" and "lists", each has its own.
    "object": lambda frame: _labels_as(object)(_labels_as("category")(frame)),
    "unshared": lambda frame: frame.assign(
        **{name: pd.Series(frame[name].tolist(), frame.index, object) for name in frame.columns[:-2]}
    ),
    "categorical": _labels_as("category"),
    "integers": _integers,
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "arrays": _arrays,
    "2-D": lambda frame: _integers(frame).astype({"time": np.int64}).to_numpy(np.float64),
    "lists": lambda frame: {**frame.to_dict("list"), "time": frame["time"].to_numpy().tolist()},
    "ISO": lambda frame: frame.assign(time=np.datetime_as_string(frame["time"].to_numpy())),
}
TENSORS = {
    "COO": lambda tensor: tensor,
    "GCXS": lambda tensor: tensor.asformat("gcxs"),
    "torch-sparse": _torch_sparse,
    "dense": lambda tensor: tensor.todense(),
    "torch": _torch,
}
MODELS = {"squared": {}, "poisson": {"loss": "poisson"}, "missing": {"absent": "missing"}}
AXES = {
    "model": list(MODELS),
    "size": [1, 10],
    "kind": list(TABLES),
    "tensor": list(TENSORS),
    "rows": [1, 100, 10_000, 1_000_000],
    "labels": [100, 10_000, 100_000, 1_000_000],
    "modes": [2, 3, 4, 5, 6],
    "rank": [2, 10, 20, 50, 100],
}


@cache
def _stream(n_rows, rate, active, modes, seed):
    length = -(-n_rows // rate)
    events = datasets.make_stream(n_rows, [active] * modes, 8, length=length, noise=0.05, random_state=seed)
    names = pd.array([f"L{label}" for label in range(active)], "str")
    events = events.assign(**{name: names.take(events[name].to_numpy()) for name in events.columns[:-1]})
    return events.assign(value=np.random.default_rng(seed).integers(1, 5, n_rows).astype(float))


@dataclass(frozen=True)
class Case:
    """The models and inputs of one column of results. Only what a chosen call needs is built."""

    seed: int
    kind: str = "string"
    tensor: str = "COO"
    model: str = "squared"
    #: Multiplies the rows per period, the history and the labels in use.
    size: int = 1
    #: Rows, or entries, per call.
    rows: int = 100
    #: Labels in each mode that the stream uses, and labels that the first mode has seen before it.
    active: int = 100
    labels: int = 100
    modes: int = 3
    rank: int = 20

    @cached_property
    def events(self):
        n_calls = min(max(20_000 // self.rows, 4), 1000)
        n_rows = self.n_past + n_calls * self.rows
        return _stream(n_rows, RATE * self.size, self.active * self.size, self.modes, self.seed)

    @property
    def n_past(self):
        return HISTORY * self.size

    @cached_property
    def batches(self):
        starts = range(self.n_past, len(self.events), self.rows)
        return [TABLES[self.kind](self.events[start : start + self.rows]) for start in starts]

    @cached_property
    def present(self):
        """As `batches`, but all within the window."""
        time = self.events["time"].iloc[self.n_past - 1]
        starts = range(self.n_past, len(self.events), self.rows)
        return [TABLES[self.kind](self.events[at : at + self.rows].assign(time=time)) for at in starts]

    @cached_property
    def history(self):
        """Each idle label once, long ago, and then the start of the stream."""
        recent = self.events[: self.n_past]
        idle = recent.iloc[np.zeros(max(self.labels - self.active, 0), int)]
        names = pd.array([f"L{label}" for label in range(self.active, self.labels)], "str")
        idle = idle.assign(mode_0=names, time=idle["time"] - pd.Timedelta("20D"))
        return [TABLES[self.kind](frame) for frame in (idle, recent) if len(frame)]

    @cached_property
    def columns(self):
        names = range(self.modes + 2) if self.kind == "2-D" else self.events.columns
        return {"modes": list(names[:-2]), "value": names[-1], **self.options}

    @property
    def options(self):
        return {"random_state": self.seed, **MODELS[self.model]}

    def new_continuous(self):
        clock = {"period": 86_400e6, "time": self.modes} if self.kind == "2-D" else {"period": "1D"}
        return ContinuousCP(self.rank, **clock, **self.columns, **SWEEPS)

    @cached_property
    def continuous(self):
        model = self.new_continuous()
        for table in self.history:
            model.partial_fit(table)
        return model

    @cached_property
    def incremental(self):
        model = IncrementalParafac(self.rank, **self.columns, **SWEEPS)
        for table in self.history:
            model.partial_fit(table)
        return model

    @cached_property
    def tensors(self):
        """Tensors with `rows` entries, a twentieth of whose cells are filled."""
        rng, side = np.random.default_rng(self.seed), int((20 * self.rows) ** (1 / self.modes)) + 1
        tensors = [sparse.random((side,) * self.modes, nnz=self.rows, random_state=rng) for _ in range(2)]
        return [TENSORS[self.tensor](tensor) for tensor in tensors] * (10 if self.rows < 100_000 else 2)

    @cached_property
    def of_tensors(self):
        return IncrementalParafac(self.rank, **self.options, **SWEEPS).fit(self.tensors[0])

    @cached_property
    def singles(self):
        events = self.events[self.n_past :][:20_000]
        labels = events.iloc[:, :-2].itertuples(index=False, name=None)
        return list(zip(labels, events["time"], events["value"], strict=True))


def _reading(owner, read):
    return lambda case: (read, [getattr(case, owner)] * 50)


def _changing(owner, method, inputs, **options):
    def prepare(case):
        model = copy.deepcopy(getattr(case, owner))
        return partial(getattr(model, method), **options), getattr(case, inputs)

    return prepare


def _update(case):
    update = copy.deepcopy(case.continuous).update
    return lambda event: update(*event), case.singles


def _saving(owner, reads_back):
    def prepare(case):
        model, path = getattr(case, owner), Path(_folder().name, "model.zip")
        model.save(path)
        return load if reads_back else model.save, [path] * 3

    return prepare


_folder = cache(tempfile.TemporaryDirectory)
_READS = {
    "decomposition_": lambda model: model.decomposition_,
    "labels_": lambda model: model.labels_[0][-1],
    "to_frames": lambda model: model.to_frames(),
    "describe": lambda model: model.describe(),
    "repr": repr,
}
#: Each gives a function and the inputs to call it with, one after the other.
CALLS = {
    "continuous.fit": lambda case: (case.new_continuous().fit, case.batches),
    "continuous.partial_fit": _changing("continuous", "partial_fit", "batches"),
    "continuous.partial_fit_score": _changing("continuous", "partial_fit_score", "batches"),
    "continuous.explain": _changing("continuous", "partial_fit_score", "batches", explain=True),
    "continuous.predict": lambda case: (case.continuous.predict, case.present),
    "continuous.predict_ahead": lambda case: (case.continuous.predict, case.batches),
    "continuous.score": lambda case: (case.continuous.score, case.present),
    "incremental.fit": lambda case: (
        IncrementalParafac(case.rank, **case.columns, **SWEEPS).fit,
        case.batches,
    ),
    "incremental.partial_fit": _changing("incremental", "partial_fit", "batches"),
    "incremental.transform": lambda case: (partial(case.incremental.transform, mode=0), case.batches),
    "incremental.score": lambda case: (case.incremental.score, case.batches),
    "incremental.predict": lambda case: (case.incremental.predict, case.batches),
    "sparse_parafac": lambda case: (
        partial(sparse_parafac, rank=case.rank, **case.columns, **SWEEPS),
        case.batches,
    ),
    "metrics.fitness": lambda case: (
        partial(metrics.fitness, case.incremental.to_frames(), value=case.columns["value"]),
        case.batches,
    ),
    "tensor.fit": lambda case: (IncrementalParafac(case.rank, **case.options, **SWEEPS).fit, case.tensors),
    "tensor.partial_fit": _changing("of_tensors", "partial_fit", "tensors", append=-1),
    "tensor.transform": lambda case: (case.of_tensors.transform, case.tensors),
    "tensor.score": lambda case: (case.of_tensors.score, case.tensors),
    "tensor.sparse_parafac": lambda case: (
        partial(sparse_parafac, rank=case.rank, **case.options, **SWEEPS),
        case.tensors,
    ),
    "tensor.fitness": lambda case: (partial(metrics.fitness, case.of_tensors.decomposition_), case.tensors),
}
#: Calls that take no table or tensor, and so depend on the model alone.
MODEL_CALLS = {
    "continuous.update": _update,
    "continuous.advance_to": lambda case: (
        copy.deepcopy(case.continuous).advance_to,
        [moment for _, moment, _ in case.singles],
    ),
    "continuous.refit": lambda case: (ContinuousCP.refit, [copy.deepcopy(case.continuous)] * 3),
    "continuous.fitness": _reading("continuous", ContinuousCP.fitness),
    "continuous.anomalies": _reading("continuous", ContinuousCP.anomalies),
    "continuous.anomalies_by": _reading("continuous", lambda model: model.anomalies(by=model.modes[0])),
    "continuous.forecast": _reading("continuous", ContinuousCP.forecast),
    "continuous.forecast_10": _reading("continuous", lambda model: model.forecast(10)),
    "continuous.forecast_by": _reading("continuous", lambda model: model.forecast(by=model.modes[0])),
    "continuous.window_": _reading("continuous", lambda model: model.window_),
    "continuous.time_": _reading(
        "continuous", lambda model: (model.time_, model.n_events_, model.n_dropped_)
    ),
    "incremental.shape_": _reading("incremental", lambda model: model.shape_),
}
for _owner in "continuous", "incremental":
    MODEL_CALLS |= {f"{_owner}.{name}": _reading(_owner, read) for name, read in _READS.items()}
    MODEL_CALLS |= {f"{_owner}.save": _saving(_owner, False), f"{_owner}.load": _saving(_owner, True)}


def mean_time(call: Callable, inputs: Iterable, budget: float) -> float:
    """Return the seconds per call, after a first one that loads the kernels, for up to `budget` seconds."""
    first, *others = inputs
    call(first)
    start = time.perf_counter()
    for n_calls, given in enumerate(others, 1):  # noqa: B007
        call(given)
        if time.perf_counter() - start > budget:
            break
    return (time.perf_counter() - start) / n_calls


def peak_bytes(call: Callable, inputs: list) -> int:
    """Return the most memory that Python and NumPy take during one call."""
    call(inputs[0])
    tracemalloc.start()
    call(inputs[1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def names_for(axis: str) -> list[str]:
    """Return the calls whose cost can depend on an axis."""
    if axis in ("kind", "tensor"):
        return [name for name in CALLS if name.startswith("tensor") == (axis == "tensor")]
    if axis in ("labels", "size"):
        return [name for name in CALLS | MODEL_CALLS if not name.startswith(("tensor", "sparse"))]
    return list(CALLS if axis == "rows" else CALLS | MODEL_CALLS)


def sweep(base: Case, axis: str, values: list, names: list[str], budget: float, memory: bool) -> pd.DataFrame:
    """Return milliseconds, or megabytes, by call and by value of the axis."""
    results = {}
    # The first value runs twice, since a process's first large arrays and kernels cost more.
    for value in [values[0], *values]:
        case = replace(base, **{axis: value})
        results[value] = {
            name: peak_bytes(*prepare(case)) / 1e6 if memory else mean_time(*prepare(case), budget) * 1e3
            for name, prepare in (CALLS | MODEL_CALLS).items()
            if name in names and (name, case.kind) != ("metrics.fitness", "2-D")  # That would be a matrix.
        }
    return pd.DataFrame(results)


def small_batches(base: Case, kinds: list[str], n_rows: int = 40_000) -> pd.DataFrame:
    """Return microseconds per row of the same rows in one call and in many, each the best of three runs."""
    results = {}
    for kind in kinds:
        case = replace(base, kind=kind, rows=n_rows)
        events, times = case.events[case.n_past :][:n_rows], {}
        for size in n_rows, base.rows:
            tables = [TABLES[kind](events[start : start + size]) for start in range(0, n_rows, size)]
            for model in [copy.deepcopy(case.continuous) for _ in range(3)]:
                start = time.perf_counter()
                for table in tables:
                    model.partial_fit(table)
                times[size] = min((time.perf_counter() - start) / n_rows * 1e6, times.get(size, np.inf))
        results[kind] = {**times, "ratio": times[base.rows] / times[n_rows]}
    return pd.DataFrame(results)


def single_rows(base: Case, n_rows: int = 20_000) -> pd.DataFrame:
    """Return microseconds per row of `update` by kind of time, and of a batch, each the best of five runs."""
    case = replace(base, rows=n_rows)
    labels, times, values = zip(*case.singles, strict=True)
    named = [dict(zip(case.columns["modes"], each, strict=True)) for each in labels]
    spellings = {
        "Timestamp": (labels, times),
        "datetime": (labels, [moment.to_pydatetime() for moment in times]),
        "datetime64": (labels, [moment.to_datetime64() for moment in times]),
        "ISO": (labels, [moment.isoformat() for moment in times]),
        "dict, Timestamp": (named, times),
    }
    runs = {"batch": lambda model: model.partial_fit(case.batches[0])}
    for name, columns in spellings.items():
        runs[name] = lambda model, columns=columns: list(map(model.update, *columns, values))
    costs = pd.Series(np.inf, list(runs))
    for name, run in [*runs.items()] * 5:
        model = copy.deepcopy(case.continuous)
        start = time.perf_counter()
        run(model)
        costs[name] = min(costs[name], (time.perf_counter() - start) / n_rows * 1e6)
    return pd.DataFrame({"µs per row": costs, "ratio": costs / costs["batch"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("axis", choices=[*AXES, "batches", "update", "alternatives"])
    parser.add_argument("--values", nargs="+", help="points on the axis")
    parser.add_argument("--calls", nargs="+", default=[""], help="only calls whose names end in one of these")
    parser.add_argument("--budget", type=float, default=0.1, help="seconds to spend on each figure")
    parser.add_argument("--memory", action="store_true", help="report peak megabytes in place of time")
    for field in fields(Case):
        default = secrets.randbelow(10**6) if field.name == "seed" else field.default
        parser.add_argument(f"--{field.name}", type=field.type, default=default)
    args = parser.parse_args()
    base = Case(**{field.name: getattr(args, field.name) for field in fields(Case)})
    print(base)
    if args.axis == "alternatives":
        table = alternatives.compare(base.rank, base.seed, args.values)
    elif args.axis == "update":
        table = single_rows(base)
    elif args.axis == "batches":
        print("Microseconds per row, by rows per call")
        table = small_batches(base, args.values or AXES["kind"])
    else:
        print("Peak megabytes" if args.memory else "Milliseconds per call")
        values = list(map(type(AXES[args.axis][0]), args.values or AXES[args.axis]))
        names = [name for name in names_for(args.axis) if name.endswith(tuple(args.calls))]
        table = sweep(base, args.axis, values, names, args.budget, args.memory)
        if args.axis == "size":
            table["ratio"] = table[values[-1]] / table[values[0]]
    print(table.to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
