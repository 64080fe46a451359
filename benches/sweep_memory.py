#!/usr/bin/env python3
"""Sweep --memory on llama-bench, from no limit to the least that fits, and plot the speed.

    python benches/sweep_memory.py --plot docs/budgets.svg

Budgets are given as the share that is left of the activation memory: all that the unlimited run's fullest rank holds
beyond its weights, gradients and optimizer state. Beside them runs --recompute with each of several schedules.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from running import build, output_of, run_ours, write_inputs

JOB = ["--ranks", "2", "--batch-size", "16", "--seq-len", "512"]
SHARES = [0.75, 0.5, 0.35, 0.25]
UNTIMED_STEPS, TIMED_STEPS = 1, 2


@dataclass
class Point:
    label: str
    flags: list[str]
    plan: dict = field(default_factory=dict)
    rates: list[float] = field(default_factory=list)

    @property
    def mib(self) -> float:
        return max(self.plan["peak_bytes"]) / 2**20

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def choose_points(girandole: Path, folder: Path) -> list[Point]:
    command = [str(girandole), "plan", "--model", str(folder), *JOB]

    def planned(label: str, *flags: str) -> Point:
        return Point(label, list(flags), json.loads(output_of([*command, "--format", "json", *flags])))

    unlimited = planned("no limit", "--memory", "1TiB")
    fullest = max(unlimited.plan["memory"], key=lambda rank: sum(rank.values()))
    fixed = fullest["weights"] + fullest["gradients"] + fullest["optimizer"]
    activations = sum(fullest.values()) - fixed
    refusal = subprocess.run([*command, "--memory", "1"], capture_output=True, text=True, check=False).stderr
    least = planned("least", "--memory", re.findall(r"a budget of (\w+(?:\.\w+)?)", refusal)[0])
    budgets = {share: round(fixed + share * activations) for share in SHARES}
    fitting = {share: budget for share, budget in budgets.items() if budget > max(least.plan["peak_bytes"])}
    points = [unlimited, *(planned(f"{share}", "--memory", str(budget)) for share, budget in fitting.items()), least]
    for schedule, count in [("1f1b", "auto"), ("1f1b", "16"), ("zbv", "16")]:
        flags = ["--recompute", "--schedule", schedule, "--microbatches", count]
        recomputing = planned(" ".join(flags), *flags)
        points += [recomputing, planned("the same memory", "--memory", str(max(recomputing.plan["peak_bytes"])))]
    return points


def plot(points: list[Point]) -> str:
    right, top = 1.05 * max(point.mib for point in points), 1.1 * max(point.rate for point in points)

    def place(point: Point) -> tuple[float, float]:
        return round(60 + 560 * point.mib / right, 1), round(270 - 250 * point.rate / top, 1)

    def text(x: float, y: float, anchor: str, words: str, colour: str = "#1c1c1c") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    budgets = sorted((point for point in points if "--memory" in point.flags), key=lambda point: point.mib)
    line = " ".join("{},{}".format(*place(point)) for point in budgets)
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="310" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/><path d="M60 20V270H620" fill="none" stroke="#888"/>',
        f'<polyline points="{line}" fill="none" stroke="#2b7bc9"/>',
        text(340, 303, "middle", "forecast peak of the fullest rank, MiB"),
        text(64, 16, "start", "tokens/s"),
        text(620, 240, "end", "--memory", "#2b7bc9"),
        text(620, 258, "end", "--recompute", "#d9822b"),
    ]
    parts += [text(60 + 560 * mib / right, 286, "middle", str(mib)) for mib in range(0, int(right), 20)]
    parts += [text(54, 274 - 250 * rate / top, "end", f"{rate:,}") for rate in range(0, int(top), 500)]
    for point in points:
        colour = "#2b7bc9" if point in budgets else "#d9822b"
        parts.append('<circle cx="{}" cy="{}" r="3.5" fill="{}"/>'.format(*place(point), colour))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=5, help="of each point, in alternation")
    parser.add_argument("--programs", type=Path, help="a folder with the built examples, and girandole one level up")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    args = parser.parse_args()
    programs = args.programs or build(["pipeline_gpt"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, "llama-bench", {}, 100_000)
        points = choose_points(programs.parent / "girandole", folder)
        flags = [*JOB, "--data", str(folder / "data.txt"), "--steps", str(UNTIMED_STEPS + TIMED_STEPS)]
        for _ in range(max(args.runs, 1)):
            for point in points:
                point.rates.append(run_ours(programs, folder, flags + point.flags, UNTIMED_STEPS)[0])
    print(f"{'MiB':>6}{'tokens/s':>9}{'least':>7}{'most':>7}{'ratio':>7}")
    for point in points:
        speed = f"{point.rate:9.0f}{min(point.rates):7.0f}{max(point.rates):7.0f}{point.rate / points[0].rate:7.2f}"
        chosen = f"{point.plan['schedule']}, {point.plan['microbatches']} microbatches"
        print(f"{point.mib:6.1f}{speed}  {point.label}: {chosen}, recomputing {point.plan['recomputed_layers']}")
    if args.plot:
        args.plot.write_text(plot(points))


if __name__ == "__main__":
    main()
