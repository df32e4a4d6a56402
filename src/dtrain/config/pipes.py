"""`pipe:` commands, WebDataset's way to name a file by the shell command that prints it."""

PIPE_PREFIX = "pipe:"


def is_command(location: str) -> bool:
    """Whether `location` is a shell command, such as `pipe:curl -s https://host/train-000.tar`, and not a path."""
    return location.startswith(PIPE_PREFIX)
