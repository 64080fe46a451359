"""Prints the medians of the figures of speed, side by side."""

import statistics

from host import Figure


def grouped(figures: list[Figure], *keys: str) -> dict[str, list[Figure]]:
    groups: dict[str, list[Figure]] = {}
    for figure in figures:
        groups.setdefault(" ".join(str(figure[key]) for key in keys if key in figure), []).append(figure)
    return groups


def median(figures: list[Figure], key: str) -> float:
    return float(statistics.median(figure.get(key, 0) for figure in figures))


def summarise_steps(work: str, figures: list[Figure]) -> None:
    """Ratios are to PyTorch's fastest entry, in which a number after the case is the rows of a microbatch."""
    entries = grouped(figures, "case", "microbatch_rows")
    theirs = [runs for runs in entries.values() if runs[0]["side"] != "girandole"]
    best = max(theirs, key=lambda runs: median(runs, "tokens_per_second"), default=None)
    print(f"\n{work}\n{'tokens/s':>9}{'ratio':>7}{'MiB':>8}{'ratio':>7}{'forecast':>9}{'runs':>5}")
    for name, runs in entries.items():
        line = ""
        for key, width in [("tokens_per_second", 9), ("mib", 8)]:
            own, base = median(runs, key), median(best, key) if best else 0
            line += f"{own:{width}.0f}" + (f"{own / base:7.2f}" if base else " " * 7)
        print(f"{line}{round(median(runs, 'forecast_mib')) or '':>9}{len(runs):5}  {name}")


def summarise(figures: list[Figure]) -> None:
    if any(figure["rehearsal"] for figure in figures):
        print("\nThis was a rehearsal. Its times say nothing of a GPU.")
    for work, own in grouped([figure for figure in figures if "work" in figure], "work").items():
        summarise_steps(work, own)
    kernels = grouped([figure for figure in figures if "ms" in figure], "kernel")
    if kernels:
        print("\nmilliseconds, forward and backward")
    for kernel, own in kernels.items():
        sides = (f"{side} {median(runs, 'ms'):.3f}" for side, runs in grouped(own, "side").items())
        print(f"{kernel:24}", ", ".join(sides))
