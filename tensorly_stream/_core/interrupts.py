"""Ctrl-C and other signals, held back while several things must change together."""

# The wrappers in `signal` convert to enums, which makes a look at every handler thirty times as slow.
import _signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Run the Python handlers of signals, any of which may raise, only once the block is over.

    Blocking the signals would not do: another thread would receive them, and Python would still run the handler here.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    found = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True)
    handlers = {number: handler for number, handler in found if callable(handler)}
    held: dict[int, Any] = {}
    is_over = False

    def hold(number: int, frame: Any) -> None:
        if is_over:  # One handler has raised before this one was put back.
            _signal.signal(number, handlers[number])
            handlers[number](number, frame)
        else:
            held[number] = frame

    try:
        for number in handlers:
            _signal.signal(number, hold)
        yield
    finally:
        is_over = True
        try:
            for number, handler in handlers.items():
                _signal.signal(number, handler)
        finally:
            _deliver(held, handlers)


def _deliver(held: dict[int, Any], handlers: dict[int, Any]) -> None:
    """Run the handler of each held signal, even if another one raises."""
    if held:
        number, frame = held.popitem()
        try:
            handlers[number](number, frame)
        finally:
            _deliver(held, handlers)
