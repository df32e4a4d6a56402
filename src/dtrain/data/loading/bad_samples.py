"""The budget of unreadable images, `--max-bad-samples`."""

from collections.abc import Iterable, Mapping

from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log


class BadSamples:
    """Counts the unreadable images, each once however many epochs or ranks meet it. `budget` of them may pass."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        #: Each unreadable image so far: where it is -> what is wrong with it.
        self.known: dict[str, str] = {}

    def add(self, reports: Iterable[Mapping[str, str]]) -> None:
        """Warn of each new image in `reports`, which are shaped like `known`. Past the budget, raise `UserError`."""
        found: list[tuple[str, str]] = []
        for report in reports:
            found.extend(report.items())
        for name, reason in sorted(found):  # the same order, whichever rank met which image
            if name not in self.known:
                self.known[name] = reason
                log.warning(f"Skipping the unreadable image {name}: {reason}")
        if len(self.known) > self.budget:
            raise UserError(
                f"{len(self.known)} images are unreadable, more than --max-bad-samples {self.budget}: "
                f"{abbreviate(self.known)}. Replace them, or raise the budget."
            )
