"""`python -m dtrain.cluster.torchrun ...` is torchrun, except that it leaves stopping to its ranks.

torchrun itself takes a stop signal for the start of its own end. It kills its ranks 30 seconds later, even in the
middle of a save, and at a third signal it leaves at once. This one passes each signal on, and goes on waiting. So the
ranks have all the time that SLURM gives them, and a run that was saved ends with the status 0.
"""

import signal
import sys
from contextlib import suppress
from types import FrameType

import psutil
from torch.distributed import run


def _pass_on(number: int, _frame: FrameType | None) -> None:
    ranks = psutil.Process().children()
    if not ranks:  # there is nothing to save yet, or any more
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, _pass_on)
    run.main(["--signals-to-handle=SIGINT,SIGHUP,SIGQUIT", *sys.argv[1:]])


if __name__ == "__main__":
    main()
