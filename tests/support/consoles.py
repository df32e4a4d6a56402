"""Consoles for a process that `started` forks. It cannot import a test's own module."""

import os


def print_to(open_console):
    reader, writer = open_console()
    os.environ["READER"] = str(reader)
    os.dup2(writer, 1)
    os.dup2(writer, 2)


def open_full_disk():
    return None, os.open("/dev/full", os.O_WRONLY)
