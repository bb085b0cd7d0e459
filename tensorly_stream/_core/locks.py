"""Locks that are safe to inherit through ``fork``."""

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_forking = threading.local()


def new_lock() -> "threading.RLock":
    """Return a re-entrant lock. A fork waits for it, so no child inherits a half-changed model."""
    lock = threading.RLock()
    _locks[id(lock)] = lock
    return lock


def _acquire_all() -> None:
    _forking.held = []
    # One order for all, or two threads that fork at once could wait for each other.
    for lock in sorted(filter(None, (reference() for reference in _locks.valuerefs())), key=id):
        lock.acquire()
        _forking.held.append(lock)


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
