"""A folder on each executor, which removes itself once its call no longer comes by.

A call cannot count on removing its own files: an executor may be taken by another job or killed, and so may the
caller. So tasks renew a lease on the folder, and a small process removes the folder when the lease has run out.
"""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

#: The file whose time of modification is the end of the lease.
LEASE_FILE = "lease"
#: A lease lasts this many times as long as the task or job that it must outlast.
LEASE_FACTOR = 3
_SECONDS_BETWEEN_RENEWALS = 1.0

# It tries until the folder is gone, since Windows cannot remove a file while a worker has it mapped.
_WATCHER = """
import os, shutil, sys, time

folder, lease = sys.argv[1:]
while os.path.isdir(folder):
    try:
        end = os.path.getmtime(lease)
    except OSError:
        end = 0
    if end < time.time():
        shutil.rmtree(folder, ignore_errors=True)
    time.sleep(0.2)
"""


class Lease(NamedTuple):
    """A call's claim to its folder. The methods run on an executor."""

    #: Names the call, and its folder.
    token: str
    #: How long the folder is kept after a task, at least.
    seconds: float

    @property
    def folder(self) -> Path:
        """Spark tells its Python workers where the executor's local disk is."""
        return Path(os.environ["SPARK_LOCAL_DIRS"].split(",")[0], "tensorly-stream", self.token)

    @contextmanager
    def held(self) -> Iterator[Path]:
        """Yield the folder, and keep it while the block runs and for a while after."""
        began = time.monotonic()
        is_over = threading.Event()

        def keep_renewing() -> None:
            while not is_over.wait(_SECONDS_BETWEEN_RENEWALS):
                self._renew(self.seconds)

        self._renew(self.seconds)
        renewer = threading.Thread(target=keep_renewing, daemon=True)
        renewer.start()
        try:
            yield self.folder
        finally:
            is_over.set()
            renewer.join()
        # The job's other tasks may take longer than this one did.
        self._renew(max(self.seconds, LEASE_FACTOR * (time.monotonic() - began)))

    def end(self) -> None:
        """Remove the folder now."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def _renew(self, seconds: float) -> None:
        lease = self.folder / LEASE_FILE
        try:
            self.folder.mkdir(0o700, parents=True)
            is_new = True
        except FileExistsError:
            is_new = False
        with suppress(FileNotFoundError):  # The last lease ran out just now, which costs only the cache.
            lease.open("a").close()
            end = time.time() + seconds
            os.utime(lease, (end, end))
        if is_new:
            subprocess.Popen(
                [sys.executable, "-S", "-P", "-c", _WATCHER, self.folder, lease],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # It must outlive the executor.
            )
