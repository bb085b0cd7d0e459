"""A fitted `IncrementalParafac` as `recommend` sees it."""

import numpy as np

from tensorly_stream._inputs.coordinates import unnamed
from tensorly_stream._inputs.tables import Table
from tensorly_stream.incremental.state import FittedState
from tensorly_stream.ranking.queries import Mode
from tensorly_stream.ranking.recommender import Rankable


class RankableState(Rankable):
    """A model of plain tensors has row indices in place of labels."""

    def __init__(self, state: FittedState) -> None:
        self._model = state.model
        self._rank = state.settings.rank
        if state.row_schema is None:
            self.modes = [Mode(unnamed(number), size, None) for number, size in enumerate(state.model.shape)]
        else:
            self.modes = [Mode(labels.name, len(labels), labels) for labels in state.row_schema.labels]
        self.other_columns = []

    def rows(self, mode: int, indices: np.ndarray) -> np.ndarray:
        return self._model.rows(mode, np.minimum(indices, self.modes[mode].size))[:, : self._rank]

    def products(self, mode: int, vector: np.ndarray) -> np.ndarray:
        return self._model.products(mode, vector)

    def weights(self, table: Table) -> np.ndarray:
        return np.broadcast_to(self._model.scales[: self._rank], (table.n_rows, self._rank))
