"""Lets the monitor and the history follow the engine on a second thread, during a large call.

The monitor takes only rows that the engine has finished, and in the same order, so no result changes. Its thread gets
no signals. If it fails, its rows stay on offer, and the calling thread meets the same failure when it takes them.
"""

import threading
from collections import deque
from typing import NamedTuple

import numpy as np

from tensorly_stream._core.interrupts import uninterrupted
from tensorly_stream._core.threads import submit
from tensorly_stream.continuous.history import History
from tensorly_stream.monitoring.monitor import Monitor, NoMonitor

#: The most rows in a part, and the least. The engine has nothing to do while the monitor takes the last part, so
#: parts shrink towards the end.
PART_SIZE = 16_384
LEAST_PART_SIZE = 1024
# The engine waits once it is this many parts ahead, so that Ctrl-C never has long to wait.
_MOST_PARTS = 8


class Part(NamedTuple):
    """The arguments of `Monitor.offer`."""

    n_arrivals: int
    times: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    results: np.ndarray | None


class Backlog:
    """The rows that have been given to the engine, but not yet to the monitor."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._parts: deque[Part] = deque()
        self._lock = threading.Lock()

    def add(self, part: Part) -> None:
        """Note rows that are about to enter the engine."""
        self._parts.append(part)

    def hand_over(self, monitor: Monitor | NoMonitor, n_arrivals: int) -> None:
        """Have another thread give the monitor the rows so far, all of which have entered."""
        if len(self._parts) < _MOST_PARTS:
            submit(lambda count: self._follow(monitor, count), n_arrivals)
        else:
            self.finish(monitor, n_arrivals)
            self._history.catch_up()

    def finish(self, monitor: Monitor | NoMonitor, n_arrivals: int) -> None:
        """Bring the monitor level with the engine. No other thread touches it after this, until rows are added."""
        with self._lock:
            while self._parts:
                monitor.catch_up(self._parts[0].n_arrivals)
                with uninterrupted():
                    self._offer(monitor)
            monitor.catch_up(n_arrivals)

    def _follow(self, monitor: Monitor | NoMonitor, n_arrivals: int) -> None:
        with self._lock:
            while self._parts and self._parts[0].n_arrivals < n_arrivals:
                self._offer(monitor)
                monitor.catch_up(n_arrivals)
            self._history.catch_up()

    def _offer(self, monitor: Monitor | NoMonitor) -> None:
        monitor.offer(*self._parts[0])
        self._parts.popleft()
