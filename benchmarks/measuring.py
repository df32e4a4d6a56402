"""What the benchmarks share: interleaved rounds, and ratios with their spread."""

import statistics


def interleaved(contenders, rounds):
    """name -> its result in each round. Every other round runs backwards, so that drift favours nobody."""
    results = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def compared(work, peer, ours, theirs, target):
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return {
        "work": work,
        "peer": peer,
        "ours": statistics.median(ours),
        "theirs": statistics.median(theirs),
        "ratio": statistics.median(ratios),
        "low": min(ratios),
        "high": max(ratios),
        "target": target,
    }
