"""The disk cache of compiled entry points.

numba's own cache looks at the entry point's file alone, so it keeps the old code of a helper that was edited
elsewhere. It also numbers a function's signatures in an index that it writes without a lock, so two processes can
leave one signature pointing at the other's code. Here a file is named by a digest of everything that its code
depends on, and there is no index.
"""

import hashlib
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile


@cache
def fingerprint(module: str) -> str:
    """Digest the source of a module, and of all that it imports from its package at the top level.

    The first call must come as the module is imported, before anyone can edit the files.
    """
    path = getattr(sys.modules.get(module), "__file__", None)
    if path is None or not Path(path).is_file():
        return ""
    source, package = Path(path).read_bytes(), module.partition(".")[0]
    digest = hashlib.sha256(source)
    for parent, names in re.findall(rf"^from ({package}[\w.]*) import (\([^)]*|.*)", source.decode(), re.M):
        members = [f"{parent}.{name}" for name in re.findall(r"\w+", names)]
        for imported in [member for member in members if member in sys.modules] or [parent]:
            digest.update(fingerprint(imported).encode())
    return digest.hexdigest()


class _Files(IndexDataCacheFile):
    def _name(self, key: Any) -> str:
        return self._data_name_pattern.format(
            number=int(hashlib.sha256(repr(key).encode()).hexdigest()[:16], 16)
        )

    def save(self, key: Any, data: Any) -> None:
        self._save_data(self._name(key), data)

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            return self._load_data(self._name(key))


class DigestCache(FunctionCache):
    """Raises ``RuntimeError`` where no folder is writable."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _Files(self._cache_path, self._impl.filename_base, None)
        self._sources = fingerprint(function.__module__)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        # The methods of a `State` argument are compiled in, wherever they are written.
        arguments = [(str(kind), getattr(kind, "sources", "")) for kind in getattr(sig, "args", sig)]
        options = numba.__version__, bool(numba.config.BOUNDSCHECK)
        return super()._index_key(arguments, codegen), self._sources, options

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # A full disk only means compiling again next time.
            super().save_overload(sig, data)
