"""Works a run on the simulated GPU twice: undisturbed, and killed at random moments and resumed each time.

    python kills.py FOLDER CALM_URL URL SEED KILLS WIDTH

Each life is a fork, so Python's start is paid for once. A moment is counted in events and function calls, not in
seconds, so that the kills land inside the run on a machine of any speed.
"""

import gc
import itertools
import os
import random
import signal
import sys
from pathlib import Path

from simulated_gpu import optimize, resume


def live(folder, url, width, listener=None):
    """A wide run has the built-in Coder too."""
    folder.mkdir(exist_ok=True)
    if runs := list(folder.glob("runs/*")):
        return resume(runs[0], _listener=listener)
    options = {"max_rounds": 7} if width == 1 else {"max_rounds": 3, "width": width, "no_builtin": False}
    return optimize(folder, model="scripted", base_url=url, no_lessons=True, _listener=listener, **options)


def fatal_listener(events, calls):
    logged, called = itertools.count(), itertools.count()

    def count_down(*_):
        if next(called) == calls:
            os.kill(os.getpid(), signal.SIGKILL)

    return lambda *_: sys.setprofile(count_down) if next(logged) >= events else None


def main(folder, calm_url, url, seed, kills, width):
    live(Path(folder, "calm"), calm_url, int(width))
    gc.freeze()  # else a collection in each fork would copy every page
    chance = random.Random(seed)
    for _ in range(int(kills)):
        listener = fatal_listener(chance.randrange(4), chance.randrange(6000))
        if not (child := os.fork()):
            live(Path(folder, "killed"), url, int(width), listener)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    live(Path(folder, "killed"), url, int(width))


if __name__ == "__main__":
    main(*sys.argv[1:])
