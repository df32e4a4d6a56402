"""The budget of unreadable images."""

from collections.abc import Iterable, Mapping

from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log


class BadSamples:
    """Each is counted once, however many epochs or ranks meet it."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.known: dict[str, str] = {}

    def add(self, reports: Iterable[Mapping[str, str]]) -> None:
        for name, why in sorted(item for report in reports for item in report.items()):
            if name not in self.known:
                self.known[name] = why
                log.warning(f"Skipping the unreadable image {name}: {why}")
        if len(self.known) > self.budget:
            raise UserError(
                f"{len(self.known)} images are unreadable, more than --max-bad-samples {self.budget}: "
                f"{abbreviate(self.known)}. Replace them, or raise the budget."
            )
