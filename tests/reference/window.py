"""The continuous tensor model by its definition: every answer is worked out afresh from the list of rows."""

from collections import defaultdict
from fractions import Fraction
from math import fsum

import numpy as np


class Stream:
    """Remembers every row ``(labels, time, value)`` that reached the window, in exact arithmetic."""

    def __init__(self, n_modes, period, n_periods):
        self.period, self.n_periods = Fraction(period), n_periods
        self.labels = [[] for _ in range(n_modes)]
        self.rows, self.first_ages = [], []
        self.time, self.n_dropped = None, 0

    def age(self, time):
        """Definition 3: the unit that ends `age` periods before the clock holds the times in ``(t - T, t]``."""
        return (Fraction(self.time) - Fraction(time)) // self.period

    def advance_to(self, time):
        self.time = time if self.time is None else max(self.time, time)
        return self

    def add(self, rows):
        """Take the rows of one call, in any order."""
        for labels, time, value in sorted(rows, key=lambda row: row[1]):
            age = self.advance_to(time).age(time)
            if age >= self.n_periods:
                self.n_dropped += 1
                continue
            self.rows.append((labels, time, value))
            self.first_ages.append(age)
            for known, label in zip(self.labels, labels, strict=True):
                if label not in known:
                    known.append(label)
        return self

    @property
    def n_events(self):
        """One arrival for each row, and a shift or expiry for each period that it has aged since."""
        ages = (min(self.age(time), self.n_periods) for _, time, _ in self.rows)
        return len(self.rows) + sum(ages) - sum(self.first_ages)

    def current(self):
        """Return the rows that are in the window."""
        return [row for row in self.rows if self.age(row[1]) < self.n_periods]

    def cells(self):
        """Definition 4, as ``{(*labels, period): value}`` for the non-zero cells."""
        terms = defaultdict(list)
        for labels, time, value in self.current():
            terms[*labels, self.n_periods - 1 - self.age(time)].append(value)
        return {cell: fsum(values) for cell, values in terms.items() if fsum(values)}


def dense_window(indices, times, values, shape, period, clock):
    """Definition 4 for arrays of whole-number times, as a dense tensor whose `shape` ends with the periods."""
    window, ages = np.zeros(shape), (clock - times) // period
    inside = (ages >= 0) & (ages < shape[-1])
    np.add.at(window, (*indices[inside].T, shape[-1] - 1 - ages[inside]), values[inside])
    return window
