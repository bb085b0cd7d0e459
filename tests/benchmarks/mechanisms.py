"""What each mechanism of the predictive model is worth: a copy of the package is edited to lack it, and measured.

python -m tests.benchmarks.mechanisms DATA_FOLDER PEERS_FILE [MECHANISM ...]

`PEERS_FILE` is the file that ``tests.benchmarks.panels --keep`` writes. Each variant compiles anew. Its line gives

- the error on each panel over the best peer's, and their geometric mean;
- the squared error of the flights' day-ahead forecasts, over that of the mean of four weeks;
- how many draws of the simulation study are right;
- DARPA's ROC-AUC at a period of an hour, and the share of its normal rows that score above 5;
- the first test that fails. The NumPy twin is left out, as it notices any change, for better or worse.
"""

import argparse
import contextlib
import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from tensorly_stream import ContinuousCP
from tests.benchmarks import forecasts, panels
from tests.reference import simulation

N_DRAWS = 24
N_DAYS = 7

_LEARN_RUNS = {r"if own.run <= n_steps and is_taught:": "if is_taught:"}
#: Each pattern matches once in the package of the predictive model, and gives way to the text beside it.
VARIANTS = {
    "nothing": {},
    "raking": {r"range\(_N_RAKINGS if .*\)": "range(0)"},
    "episodes": {r"return lasted / .*": "return 0.0"},
    "trend": {r"1 / trending\[3\], 1 / trending\[4\]": "0.0, 0.0"},
    "trust": {r"0.5 \+ 0.5 \* \(slowest": "1.0 + 0.0 * (slowest"},
    "pooled-errors": {r"scale = scale_of\(errors\) / .*": "scale = 0.0"},
    "last-turns": {r"stages\[at:at\] = .*": "pass"},
    "second-turns": {r"return cycle.n_bins <= n_lived .*": "return False"},
    "stability": {r"return scale / \(scale \+ abs\(now - before\)\)": "return 1.0"},
    "bound": {r"learnt = regulars.at_distance\(.*": "learnt = raw"},
    "outages": {r"is_taught = n_due < .*": "is_taught = True"},
    "bursts": {r"if excess > 1 and": "if excess > np.inf and"},
    # Without restarts, only learning a run can end it.
    "restarts": {r"return abs\(own.cusum\) >= .*": "return False"} | _LEARN_RUNS,
    "own-seasons": {r"if slot < self.capacity and self.bins": "if not slot and self.bins"},
    "tails": {r"np.sqrt\(tail \+ SLACK\)": "np.sqrt(0.0 * tail + SLACK)"},
    "learning-again": {r"log.add\(step, cell, 1.0, value\)": "pass"},
    "jumps": {r"jumped = self.score.*": "jumped = 0.0"},
    "stillness": {r"n_missed = 0.0 if is_resting": "n_missed = 0.0 if True"},
    "runs": _LEARN_RUNS,
}


def panel_ratios(folder, peers_file):
    theirs = json.loads(Path(peers_file).read_text())
    ratios = {
        name: panels.ours(make(folder)) / min(theirs[name].values()) for name, make in panels.PANELS.items()
    }
    return ratios | {"panels": np.exp(np.log(list(ratios.values())).mean())}


def flights(folder):
    with contextlib.redirect_stdout(io.StringIO()) as report:
        forecasts.day_ahead(folder, "flights", N_DAYS)
    return float(re.search(r"four-week mean's ([\d.]+)", report.getvalue())[1])


def darpa(folder):
    events = pd.read_parquet(folder / "darpa_1998.parquet").astype({"src": "category", "dst": "category"})
    scores = np.nan_to_num(ContinuousCP(1, "1h", modes=["src", "dst"]).partial_fit_score(events))
    is_attack = events["is_attack"].to_numpy()
    return {"darpa": roc_auc_score(is_attack, scores), "false alerts": np.mean(scores[~is_attack] > 5)}


def measure(folder, peers_file):
    folder = Path(folder)
    n_right = sum(not simulation.run(seed).faults for seed in range(N_DRAWS))
    figures = panel_ratios(folder, peers_file) | {"flights": flights(folder), f"right of {N_DRAWS}": n_right}
    return ", ".join(f"{name} {value:.4g}" for name, value in (figures | darpa(folder)).items())


@contextlib.contextmanager
def edited(package, edits):
    originals = {path: path.read_text() for path in package.rglob("*.py")}
    for pattern, replacement in edits.items():
        paths = [path for path, source in originals.items() for _ in re.findall(pattern, source)]
        assert len(paths) == 1, f"{pattern} matches {len(paths)} times"
        paths[0].write_text(re.sub(pattern, replacement, paths[0].read_text()))
    yield
    for path, source in originals.items():
        path.write_text(source)


def first_failure(copy):
    command = "-m pytest -x -q --tb=no tests/monitoring --ignore tests/monitoring/test_twin.py"
    run = subprocess.run([sys.executable, *command.split()], cwd=copy, capture_output=True, text=True)
    if not run.returncode:
        return "no test"
    failure = re.search(r"^FAILED \S+::(\S+)", run.stdout, re.M)
    assert failure, run.stdout + run.stderr
    return failure[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("peers_file", type=Path)
    parser.add_argument("mechanisms", nargs="*", help=", ".join(VARIANTS))
    args = parser.parse_args()
    paths = [str(path.resolve()) for path in (args.folder, args.peers_file)]
    code = f"import {__spec__.name} as m; print(m.measure(*{paths!r}), end='')"
    root = Path(__file__).parents[2]
    # One copy serves all variants, so that the solver is compiled only once.
    with tempfile.TemporaryDirectory() as copy:
        shutil.copy(root / "pyproject.toml", copy)
        for part in "tensorly_stream", "tests":
            shutil.copytree(root / part, Path(copy, part))
        for name in args.mechanisms or VARIANTS:
            with edited(Path(copy, "tensorly_stream", "monitoring"), VARIANTS[name]):
                figures = subprocess.check_output(
                    [sys.executable, "-Wignore", "-c", code], cwd=copy, text=True
                )
                print(f"without {name}: {figures}; fails {first_failure(copy)}", flush=True)


if __name__ == "__main__":
    main()
