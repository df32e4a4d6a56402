import os


def until_ctime_differs(path, change):
    """Repeat `change` until the file system's coarse clock shows it."""
    before = os.stat(path).st_ctime_ns
    while os.stat(path).st_ctime_ns == before:
        change()
