"""Reading how long a busy server wants its clients to wait."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

# `120`. A fraction is not in the standard, but some servers send one.
_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")
# A parameter of a `RateLimit` item: the `r=0` (requests left) and `t=55` (seconds to go) of `"resolvers";r=0;t=55`.
_PARAMETER = re.compile(r";\s*([rt])=([0-9]+)")


def requested_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds that `Retry-After` asks for, or else the hub's `RateLimit`; None if neither says."""
    retry_after = headers.get("Retry-After", "").strip()
    if _SECONDS.fullmatch(retry_after):
        return float(retry_after)
    until = _date(retry_after)
    if until:
        now = _date(headers.get("Date", "")) or datetime.now(UTC)  # the server's clock may differ from this one
        return max(0.0, (until - now).total_seconds())

    quotas = [dict(_PARAMETER.findall(item)) for item in headers.get("RateLimit", "").split(",")]
    return max((float(quota["t"]) for quota in quotas if quota.get("r") == "0" and "t" in quota), default=None)


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or UTC)
