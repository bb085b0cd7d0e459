"""Data and checks that the Spark tests share."""

import numpy as np
import pandas as pd

from tests.estimators.common import parts
from tests.spark.cluster import executor_folders, our_files, wait_until

NAMES = {"modes": ["user", "item.id", "week"], "value": "stars"}
PARAMS = {"random_state": 0, "n_iter_max": 3, **NAMES}
rng = np.random.default_rng(0)
TABLE = pd.DataFrame(rng.integers(1, [400, 12, 7, 6], (3000, 4)), columns=[*NAMES["modes"], "stars"])
TABLE["user"] = "u" + TABLE["user"].astype(str)
EARLY, LATE = TABLE[TABLE["week"] < 5][:500], TABLE[TABLE["week"] >= 5]


def gather_at_most(spark, megabytes):
    spark.conf.set("spark.tensorly_stream.maxGatherMB", str(megabytes))


def assert_close(cp, expected):
    for found, part in zip(parts(cp), parts(expected), strict=True):
        np.testing.assert_allclose(found, part, rtol=1e-8, atol=1e-8)


def assert_nothing_is_left(spark, classic):
    # Spark may give all the tasks that remove files to one executor. The other's then go when their lease ends.
    folders = executor_folders(spark)
    wait_until(lambda: not our_files(folders), seconds=30)
    assert not spark.catalog.listTables()
    assert classic.sparkContext._jsc.getPersistentRDDs().size() == 0
