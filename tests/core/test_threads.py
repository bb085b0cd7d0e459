"""The thread pool where processes begin and end."""

import subprocess
import sys

SCRIPT = """
import os, threading
from tensorly_stream._core.threads import in_parallel

def late():
    threading.main_thread().join()
    print(in_parallel(abs, [-5, -6]))

print(in_parallel(abs, [-1, -2]), flush=True)
if hasattr(os, "fork"):
    if os.fork() == 0:
        os._exit(sum(in_parallel(abs, [-3, -4])))
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
threading.Thread(target=late).start()
"""


def test_it_works_in_a_forked_child_and_after_the_main_thread_has_ended():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["[1, 2]", "[5, 6]"], done.stderr
