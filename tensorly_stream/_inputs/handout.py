"""A copy of a list that can be handed out again and again, for as long as it is still a true copy."""

from functools import wraps
from typing import Any


def _noting_edits(method: Any) -> Any:
    @wraps(method)
    def edit(self: "Handout", *args: Any, **kwargs: Any) -> Any:
        self.is_edited = True
        return method(self, *args, **kwargs)

    return edit


class Handout(list[Any]):
    """A list that knows whether it has been changed."""

    is_edited = False

    __setitem__, __delitem__, __iadd__, __imul__ = map(
        _noting_edits, (list.__setitem__, list.__delitem__, list.__iadd__, list.__imul__)
    )
    append, extend, insert, pop, remove, clear, sort, reverse = map(
        _noting_edits,
        (list.append, list.extend, list.insert, list.pop, list.remove, list.clear, list.sort, list.reverse),
    )

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)
