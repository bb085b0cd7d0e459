"""Files in format version 1, which every later release must open. Never write them again once released."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tensorly_stream import load
from tests.estimators.common import continuous, incremental, parts

FOLDER = Path(__file__).with_name("version_1")
MODELS = {
    "refresh": continuous,
    "sns_rnd+": lambda: continuous(solver="sns_rnd+"),
    "summary": incremental,
    "inparten2": lambda: incremental(solver="inparten2"),
}


def events(first, last):
    """Return a stream that depends on no random generator: three groups of users, each with its items."""
    n = np.arange(first, last)
    time = pd.Timestamp("2024-01-01", tz="Europe/Paris") + pd.to_timedelta(20 * n, "min")
    user = [f"u{user}" for user in n % 6]
    return pd.DataFrame({"user": user, "item": n % 3 * 10 + n // 6 % 2, "time": time, "day": n // 72})


@pytest.mark.parametrize("name", MODELS)
def test_a_committed_file_loads_and_goes_on(name):
    model = load(FOLDER / f"{name}.zip")
    assert model.get_params()["solver"] == name
    assert list(model.labels_[0]) == ["u0", "u1", "u2", "u3", "u4", "u5"]
    expected = json.loads((FOLDER / f"{name}.json").read_text())
    for part, saved in zip(parts(model.decomposition_), expected, strict=True):
        np.testing.assert_allclose(part, saved, atol=1e-9)
    # Each cell in use gets six events a day.
    later = events(576, 720)
    np.testing.assert_allclose(model.partial_fit(later).predict(later[-12:]), 6, rtol=0.2)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, make in MODELS.items():
        model = make().fit(events(0, 432)).partial_fit(events(432, 576))
        model.save(FOLDER / f"{name}.zip")
        (FOLDER / f"{name}.json").write_text(
            json.dumps([part.tolist() for part in parts(model.decomposition_)])
        )
