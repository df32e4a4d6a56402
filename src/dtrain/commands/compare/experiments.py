"""What a run's checkpoint says of its data and its code, which its settings cannot tell."""

import numpy as np

from dtrain.runs import identity
from dtrain.runs.checkpoint import State
from dtrain.runs.dataset import DRAWING
from dtrain.runs.split_record import Record, parts_in, undated
from dtrain.runtime.seeding import digest, hashed


def facts_of_experiment(header: State) -> dict[str, str]:
    """Hashes by name. Runs are repeats of one experiment only if they agree in all those that both have.

    A hash that depends on the seed or the fold has those in its name, so that only the same draws are compared.
    """
    record, settings = header["split"], header["config"]
    facts = identity.experiment_key(header) | {"classes": digest(*header["classes"])}
    facts["averaged"] = digest(*header.get("averaged", ()))  # a mean of weights is no repeat of the runs in it
    if "fingerprints" not in record:
        return facts | _facts_of_data(record)
    is_drawn = settings.get("val_fraction") or settings.get("fold") is not None or settings.get("max_samples")
    draw = [settings.get(name) for name in DRAWING] if is_drawn else "names"
    return facts | {f"{name} {draw}": fingerprint for name, fingerprint in record["fingerprints"].items()}


def _facts_of_data(record: Record) -> dict[str, str]:
    parts = [part for name, part in parts_in(record).items() if (name, part.origin) != ("val", "test")]
    facts: dict[str, str] = {}
    for origin in {part.origin for part in parts}:
        first, *others = of_origin = [part for part in parts if part.origin == origin]
        facts |= {
            f"{origin} names": first.fingerprint,
            f"{origin} labels": digest(first.labels, undated(first.version)),
        }
        if first.digests is not None:
            rows = first.rows | others[0].rows if others else first.rows
            # A sum is the same however the samples were divided.
            total = np.concatenate([hashed(np.asarray(part.digests), part.rows.rows()) for part in of_origin]).sum()
            facts[f"{origin} images {digest(rows.firsts, rows.lasts)}"] = str(total)
    return facts


def has_validated_on_test(header: State) -> bool:
    """Whether the run had no validation set, so that its `val` scores are of its test set."""
    fingerprints = header["split"].get("fingerprints")
    if fingerprints:
        return "test" in fingerprints and fingerprints.get("val") == fingerprints["test"]
    return header["split"]["parts"].get("val", {}).get("origin") == "test"
