"""Hangs that are noticed soon, in runs whose other stages may take as long as they need."""

import threading
import time
from pathlib import Path


def be_patient_until_a_cue():
    """A process's `set_up`. It makes progress until the tiny model has acted on a cue, on any rank."""
    from dtrain.runtime.logs import progress_bar

    def advance_until_then():
        with progress_bar("Waiting for the cue") as advance:
            while not any(Path().glob("cue-*")):
                advance(0)
                time.sleep(0.1)

    threading.Thread(target=advance_until_then, daemon=True).start()


# Source for a user's file, which can then say for itself when a short limit begins.
SHORTEN_TIMEOUT = """
def set_hang_timeout(seconds):
    import gc
    from dtrain.distributed.watchdog import Watchdog
    for watchdog in [thing for thing in gc.get_objects() if type(thing) is Watchdog]:
        watchdog.restart_clock()
        watchdog.timeout = seconds
"""
