"""Hangs that are noticed soon, in runs whose other stages may take as long as they need."""

# Source for a user's file. A short --hang-timeout would also end a healthy run on a busy machine.
SHORTEN_TIMEOUT = """
def set_hang_timeout(seconds):
    import gc
    from dtrain.distributed.watchdog import Watchdog
    for watchdog in [thing for thing in gc.get_objects() if type(thing) is Watchdog]:
        watchdog.restart_clock()
        watchdog.timeout = seconds
"""
