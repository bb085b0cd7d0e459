"""The labels of one mode, and the factor row that each stands for."""

import datetime as dt
import sys
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress, filterfalse, repeat
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from tensorly_stream._core.checks import is_number, show
from tensorly_stream._inputs.handout import Handout
from tensorly_stream._inputs.spelling import (
    are_plain,
    bare_text,
    check_precision,
    check_same_type,
    padded_texts,
    plain,
)
from tensorly_stream._inputs.tables import Problem, Table

# Up to this many rows, looking each one up is quicker than finding the distinct labels first.
_FEW_LABELS = 300
_UNSHARED = SimpleNamespace(list=[])


class Labels:
    """One mode's vocabulary. Rows never move, and all labels are of one kind, such as text or numbers.

    Planning changes nothing, so a caller can check all its input before it calls `extend`.

    Attributes
    ----------
    values : list
        The label of each row.
    rows : dict
        The row of each label. A hit is final; after a miss, ask `check_one`.
    spare : dict
        Its keys are the rows that new labels may take, the next one last. Each keeps its label until then.
    """

    def __init__(self, name: Hashable) -> None:
        self.name = name
        self.values: list[Any] = []
        self.rows: dict[Any, int] = {}
        self.spare: dict[int, None] = {}
        # The labels that differ from their bare text, by that text.
        self._padded: dict[str, str] = {}
        self._handout: Handout | None = None

    def __len__(self) -> int:
        return len(self.values)

    def handout(self) -> list[Any]:
        """Return a copy of `values` for the user. The last one serves again if it is still true and let go."""
        # Python's versions count references differently, so compare with a list that one attribute alone holds.
        is_held = sys.getrefcount(self._handout) > sys.getrefcount(_UNSHARED.list)
        last = self._handout
        if last is None or is_held or last.is_edited or len(last) != len(self.values):
            last = self._handout = Handout(self.values)
        return last

    def plan(
        self, table: Table, name: Hashable, order: np.ndarray | None = None, *, sort: bool = False
    ) -> tuple[np.ndarray, list[Any]]:
        """Return the int64 rows of a column's labels, and the new labels that those rows presume.

        `order` selects and orders the table's rows by position; those it leaves out are checked but add
        no label. New labels are numbered as they first appear in the selection, or sorted if `sort`.
        """
        rows, new = self._read(table, name, sort)
        if order is None:
            return rows, new
        rows = rows[order]
        known = len(self.values)
        if new:
            is_new = rows >= known
            codes, used = pd.factorize(rows[is_new] - known, sort=sort)
            rows[is_new] = codes + known
            new = [new[position] for position in used.tolist()]
        return rows, new

    def check_one(self, label: Any) -> Any:
        """Return one label as it is kept, or would be."""
        try:
            spelt = plain(label)
            if self.values and spelt not in self.rows:
                check_same_type(spelt, self.values[0])
                self._check_spaces(spelt, {})
        except Problem as problem:
            raise problem.at(f"Mode {self.name!r}", label) from None
        return spelt

    def named(self, rows: list[int], new_labels: list[Any]) -> list[Any]:
        """Return the labels of the rows that a plan gave."""
        values = self.values
        known = len(values)
        return [values[row] if row < known else new_labels[row - known] for row in rows]

    def lookup(self, table: Table, name: Hashable) -> np.ndarray:
        """Return the rows of a column's labels, with -1 for an unknown one."""
        rows, new = self._read(table, name)
        if new:
            rows[rows >= len(self.values)] = -1
        return rows

    def extend(self, new_labels: Sequence[Any]) -> None:
        """Give the next rows to labels that a plan returned."""
        if not new_labels:
            return
        start = len(self.values)
        try:
            self.values.extend(new_labels)
            self.rows.update(zip(new_labels, range(start, len(self.values)), strict=True))
            self._padded.update(padded_texts(new_labels))
        except BaseException:
            self.truncate(start)
            raise

    def assign(self, labels: list[Any]) -> np.ndarray:
        """Return the rows of distinct, checked labels, giving one to each that has none."""
        if self.spare:
            return np.fromiter(map(self.assign_one, labels), np.int64, len(labels))
        self.extend(list(filterfalse(self.rows.__contains__, labels)))
        return np.fromiter(map(self.rows.__getitem__, labels), np.int64, len(labels))

    def assign_one(self, label: Any) -> int:
        """Return the row of a checked label. If it has none, it takes a spare row or else the next one."""
        rows = self.rows
        values = self.values
        if (row := rows.get(label)) is not None:
            self.spare.pop(row, None)
            return row
        if not self.spare:
            self.extend([label])
            return len(values) - 1
        self._handout = None
        row = next(reversed(self.spare))
        old = values[row]
        try:
            self.spare.popitem()
            rows[label] = row
            del rows[old]
            values[row] = label
        except BaseException:
            rows.pop(label, None)
            rows[old] = row
            values[row] = old
            self.spare[row] = None
            raise
        if type(label) is str and (self._padded or label != bare_text(label)):
            self._padded.pop(bare_text(old), None)
            self._padded.update(padded_texts([label]))
        return row

    def release(self, rows: list[int]) -> None:
        """Make these the spare rows, to be taken in this order."""
        self.spare = dict.fromkeys(reversed(rows))

    def truncate(self, n: int) -> None:
        """Forget all but the first `n` labels."""
        # One by one, since a copy might not fit into memory just now.
        while len(self.values) > n:
            self._handout = None
            label = self.values.pop()
            self.rows.pop(label, None)
            if self._padded:
                self._padded.pop(bare_text(label), None)

    def export(self) -> dict[str, Any]:
        """Return what `restore` needs, for the `meta` of an estimator's ``_export``."""
        return {"name": self.name, "values": list(self.values)}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Labels":
        """Rebuild an exported vocabulary."""
        labels = cls(saved["name"])
        table = Table({saved["name"]: saved["values"]})
        values = table.column(labels.name).items()
        labels.extend(values if are_plain(values) else labels.plan(table, labels.name)[1])
        if len(labels.rows) != len(values):
            raise ValueError(f"mode {labels.name!r} has a label twice")
        return labels

    def _read(self, table: Table, name: Hashable, sort: bool = False) -> tuple[np.ndarray, list[Any]]:
        """Return each table row's factor row, numbering new labels in the table's order or sorted."""
        column = table.column(name)
        codes, labels = (table.n_rows > _FEW_LABELS and column.encoded()) or (None, column.items())
        if labels and type(labels[0]) is dt.datetime and labels[0].tzinfo:
            # To Python, the two hours that share a name when clocks go back are equal.
            labels = [pd.Timestamp(label) if type(label) is dt.datetime else label for label in labels]
        try:
            rows, new = self._rows_of(labels)
        except (Problem, TypeError):
            self._name_the_row(table, name, column.items())
            raise
        if new and is_number(new[0]):
            check_precision(table, name, column.array())
        if sort and new:
            ranking = _ranking(new)
            known = len(self.values)
            is_new = rows >= known
            rows[is_new] = np.argsort(ranking)[rows[is_new] - known] + known
            new = [new[position] for position in ranking]
        return rows if codes is None else rows.take(codes), new

    def _rows_of(self, labels: list[Any]) -> tuple[np.ndarray, list[Any]]:
        """Return the rows of `labels`, and the new ones among them."""
        if labels:
            try:  # One call for all is twice as quick as one for each.
                found = itemgetter(*labels)(self.rows)
                return np.fromiter(found if len(labels) > 1 else [found], np.int64, len(labels)), []
            except KeyError:
                pass
        rows = np.fromiter(map(self.rows.get, labels, repeat(-1)), np.int64, len(labels))
        return rows, self._number(labels, rows) if rows.min(initial=0) < 0 else []

    def _number(self, labels: list[Any], rows: np.ndarray) -> list[Any]:
        """Fill in the `rows` that are -1, and return the new labels."""
        unknown = rows < 0
        misses = list(compress(labels, unknown.tolist()))
        spellings = list(dict.fromkeys(misses))
        known = len(self.values)
        numbers: Iterable[int]
        if are_plain(spellings):
            new = spellings
            numbers = range(known, known + len(spellings))
            one_of_each_kind = new[:1]
        else:
            spelt = [plain(label) for label in spellings]
            new = [label for label in dict.fromkeys(spelt) if label not in self.rows]
            added = {label: row for row, label in enumerate(new, known)}
            numbers = [added[label] if label in added else self.rows[label] for label in spelt]
            one_of_each_kind = new
        for label in one_of_each_kind:
            check_same_type(label, self.values[0] if known else new[0])
        if self._padded or padded_texts(new):
            earlier: dict[str, str] = {}
            for label in new:
                self._check_spaces(label, earlier)
        if len(spellings) < len(misses):
            numbers = map(dict(zip(spellings, numbers, strict=True)).__getitem__, misses)
        rows[unknown] = np.fromiter(numbers, np.int64, len(misses))
        return new

    def _name_the_row(self, table: Table, name: Hashable, labels: list[Any]) -> None:
        spelt = table.convert(name, labels, plain)
        example = self.values[0] if self.values else spelt[0]
        table.convert(name, spelt, lambda label: check_same_type(label, example))
        earlier: dict[str, str] = {}
        table.convert(name, spelt, lambda label: self._check_spaces(label, earlier))

    def _check_spaces(self, label: Any, earlier: dict[str, str]) -> None:
        """Refuse "UA " beside "UA", which would silently split one label. `earlier` has the call's own."""
        if isinstance(label, str) and (bare := bare_text(label)):
            twin = bare if bare in self.rows else self._padded.get(bare) or earlier.setdefault(bare, label)
            if twin != label and twin.strip() != label.strip():
                raise Problem(
                    f"differs from the earlier label {show(twin)} only in how its accents are encoded. Spell "
                    "them alike, for example with str.normalize('NFC')"
                )
            if twin != label:
                raise Problem(
                    f"differs from the earlier label {show(twin)} only by the spaces around it. Spell them "
                    "alike, for example with str.strip(), or replace the spaces if they matter"
                )


def _ranking(labels: list[Any]) -> list[int]:
    """Return the positions of `labels` in sorted order."""
    try:
        return sorted(range(len(labels)), key=labels.__getitem__)
    except TypeError:  # Such as tuples with gaps: any order will do that does not depend on the rows'.
        return sorted(range(len(labels)), key=lambda position: repr(labels[position]))
