"""What the benchmarks share: interleaved rounds, and ratios with their spread."""

import statistics


def interleaved(contenders, rounds):
    """name -> its result in each round. Every other round runs backwards, so that drift favours nobody."""
    results = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def compared(work, peer, ours, theirs):
    """Two lists of speeds, one from each round, as their medians and the median and range of their ratios."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return {
        "work": work,
        "peer": peer,
        "ours": statistics.median(ours),
        "theirs": statistics.median(theirs),
        "ratio": statistics.median(ratios),
        "low": min(ratios),
        "high": max(ratios),
    }


def spread(comparison):
    return f"{comparison['ratio']:.2f} ({comparison['low']:.2f} to {comparison['high']:.2f})"


def markdown(header, rows, text_columns):
    """A table whose columns hold figures, except for the first few."""
    alignment = "|---" * text_columns + "|--:" * (len(header) - text_columns) + "|"
    first, *others = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, alignment, *others])
