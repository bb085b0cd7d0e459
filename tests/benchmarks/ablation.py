"""What each part of ``refresh`` is worth: a copy of the package is edited to lack it, and measured again.

python -m tests.benchmarks.ablation DATA_FOLDER [VARIANT ...]

Each variant compiles anew. Streams show the change of their mean fitness, in thousandths of it; a
``+`` after a name stands for ``non_negative=True``.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tensorly_stream import ContinuousCP, datasets
from tests.benchmarks.continuous import checkpoints, follow
from tests.benchmarks.streams import CHURNING, STEADY, load_stream
from tests.continuous.solvers.test_refresh import awkward_stream
from tests.reference.planted import matches

STREAMS = (*STEADY, *CHURNING, "hub", "bikes+")

# Name: a module of refresh, a pattern in it, and what takes its place.
VARIANTS = {
    "ridge": ("sweep", r"RIDGE \* unexplained", "0.0"),
    "weighted-ridge": ("sweep", r"mean / max\(terms.*", "1.0"),
    "damping": ("sweep", r"PULL \* \(1.0 - unexplained\)", "0.0"),
    "passes": ("constants", r"N_PASSES = \d+", "N_PASSES = 1"),
    "time-refit": ("solver", r"sweep, N_PASSES\)", "sweep, 0)"),
    "trust-region": ("constants", r"TRUST_RADIUS = .*", "TRUST_RADIUS = 1e9"),
    "gershgorin": ("steps", r"scales\[0, k\] / self.sizes\[mode, k\]", "scales[0, k] ** 2"),
    "decay": ("pace", r"\(self.decay \+ LEAST_DECAY\)", "LEAST_DECAY"),
    "least-decay": ("pace", r"\+ LEAST_DECAY\)", "+ LEAST_DECAY / 10)"),
    "overshoot": ("solver", r"= OVERSHOOT \*", "= 0.0 *"),
    "top-pace": ("pace", r"= TOP_PACE \*", "= 10 * TOP_PACE *"),
    "scouts": ("constants", r"MARGIN = .*", "MARGIN = 1e9"),
    "margin": ("constants", r"MARGIN = .*", "MARGIN = 1.0"),
    "candidates": ("constants", r"N_CANDIDATES = \d+", "N_CANDIDATES = 1"),
    "lead": ("scouts", r"cells.find\(self.lead.ids, 0\)", "-1"),
    "overlap": ("scouts", r"\(1.0 - self.scales\[0, k\]\)", "1.0"),
    "isolation": ("solver", r"\*\* 2 > self.threshold", "** 2 < 0"),
    "energy-order": ("sweep", r"TIE \* energies\[other\] \+ noise", "math.inf"),
    "positions": ("solver", r"self.positions.settle\(.*", "pass"),
}


def planted(rank, seed):
    """Return the match after two of five patterns have changed, and how many of the others have moved."""
    events, before, after = datasets.make_stream(
        40_000, period=1, length=20, change_at=10, changed=[1, 3], random_state=seed, return_factors=True
    )
    model = ContinuousCP(rank, 1, 5, modes=["mode_0", "mode_1"], shape=(50, 40), random_state=0)
    positions = matches(model.partial_fit(events[events.time < 10]), before)[0]
    later, scores = matches(model.partial_fit(events[events.time >= 10]), after)
    return scores.mean(), (positions != later)[::2].sum()


def flights(values):
    """Yield a model of the bundled flights with these values, every 100 rows after the first 4,000."""
    events = datasets.load_flights()[: len(values)].assign(value=values)
    model = ContinuousCP(10, "1D", modes=["carrier", "dest"], value="value", random_state=0).fit(
        events[:4000]
    )
    for start in range(4000, len(values), 100):
        yield model.partial_fit(events[start : start + 100])


def spiked():
    """Return the mean relative error of the other cells, while three huge values pass through."""
    values, errors = np.ones(16_000), []
    values[[4000, 4500, 6000]] = 1e9, -1e6, 1e4
    for model in flights(values):
        window = model.window_.todense()
        others = np.abs(window).max(axis=2) < 1e3
        residual = window - model.decomposition_.to_tensor()
        errors.append(np.linalg.norm(residual[others]) / np.linalg.norm(window[others]))
    return np.mean(errors)


def excess_rank():
    """Return the largest weight over the window's norm, where three components would fit exactly."""
    n, largest = np.arange(20_000), 0.0
    events = np.column_stack([n % 6, n % 3 * 2 + n // 6 % 2])
    model = ContinuousCP(20, 72, modes=["a", "b"], random_state=0)
    for rows in np.split(n, 100):
        model.partial_fit({"a": events[rows, 0], "b": events[rows, 1], "time": rows})
        largest = max(largest, model.decomposition_.weights.max() / np.linalg.norm(model.window_.data))
    return largest


def least_fitness():
    """Return the lowest fitness after any row of the tests' awkward streams."""
    least = 1.0
    for kind in "bursts", "draining", "tiny", "wild", "spikes", "churning":
        model = ContinuousCP(6, 10, 3, modes=["a", "b"], max_gap=np.inf, random_state=0)
        for a, b, time, value in zip(*awkward_stream(kind, 0).values(), strict=True):
            model.update((a, b), time, value)
            least = min(least, model.fitness())
    return least


def flooded():
    """Return the lowest fitness while rows flood one cell of a large window, each too small to be an outlier."""
    events = datasets.make_stream(200_000, period=1, length=10)
    model, fitness = ContinuousCP(5, 1, modes=["mode_0", "mode_1"], random_state=0).fit(events), []
    cell = tuple(events[model.modes].mode().iloc[0])
    for _ in range(1000):
        model.update(cell, model.time_, 100.0)
        fitness.append(model.fitness())
    return min(fitness)


def mean_fitness(stream, non_negative):
    return np.nanmean(follow(stream, checkpoints(stream, 50), non_negative=non_negative).fitness)


def n_sweeps(stream):
    history, rest = stream.split()
    return (
        ContinuousCP(**stream.params, random_state=0)
        .fit(history)
        .partial_fit(rest)
        ._stream.engine.solver.steps.generation
    )


def measure(folder):
    figures = {name: mean_fitness(load_stream(name.rstrip("+"), folder), "+" in name) for name in STREAMS}
    scores, moved = np.transpose([planted(5, seed) for seed in range(24)])
    heavy = np.random.default_rng(0).lognormal(0, 3, 30_000)
    return figures | {
        "match": scores.mean(),
        "moved": moved.sum(),
        "match at twice the rank": np.mean([planted(10, seed)[0] for seed in range(12)]),
        "spiked": spiked(),
        "heavy-tailed": min(model.fitness() for model in flights(heavy)),
        "weight": excess_rank(),
        "least": least_fitness(),
        "flooded": flooded(),
        "sweeps on crime": n_sweeps(load_stream("crime", folder)),
    }


def measure_variant(folder, module="constants", pattern="^", replacement=""):
    with tempfile.TemporaryDirectory() as copy:
        for part in "tensorly_stream", "tests":
            shutil.copytree(Path(__file__).parents[2] / part, Path(copy, part))
        path = Path(copy, "tensorly_stream/continuous/solvers/refresh", f"{module}.py")
        source, n_edits = re.subn(pattern, replacement, path.read_text())
        assert n_edits == 1, f"{pattern} matches {n_edits} times"
        path.write_text(source)
        code = f"import json, {__spec__.name} as m; print(json.dumps(m.measure({str(folder)!r})))"
        return json.loads(subprocess.check_output([sys.executable, "-W", "ignore", "-c", code], cwd=copy))


def main():
    folder = Path(sys.argv[1]).resolve()
    whole = measure_variant(folder)
    for name in ["nothing", *(sys.argv[2:] or VARIANTS)]:
        figures = measure_variant(folder, *VARIANTS[name]) if name in VARIANTS else whole
        cells = [
            f"{key} {1000 * (value / whole[key] - 1):+.0f}" if key in STREAMS else f"{key} {value:.4g}"
            for key, value in figures.items()
        ]
        print(f"without {name}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
