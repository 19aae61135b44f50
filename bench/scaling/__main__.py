"""Print each feature's CPU time through each interface: small, usual, and ten times the usual size.

A figure in brackets is the ratio to the same work without the feature. The growth is the ratio of
the largest size to the usual one, and is about 10 or less if the cost is linear.
"""

import re
import tempfile
from pathlib import Path

import click

from bench.scaling import generation, jobs, media, team
from bench.scaling.measurement import Testbed, measure_row

ROWS = [*generation.ROWS, *team.ROWS, *media.ROWS, *jobs.ROWS]


def _format_cell(times):
    return f"{times[0]:.2f} ({times[0] / times[1]:.2f})"


def _format_summary(rows, results):
    """Return a table row with the highest ratios among the interfaces of one feature."""
    ratios = [max(times[0] / times[1] for times in column) for column in zip(*results, strict=True)]
    growth = max(large[0] / typical[0] for _, typical, large in results)
    cells = " | ".join(f"{ratio:.2f}" for ratio in ratios)
    size = f"{rows[0].sizes[1]:,} {rows[0].unit}"
    return f"| {rows[0].feature} | {len(rows)} | {size} | {cells} | {growth:.1f} |"


@click.command(help=__doc__)
@click.option("--only", "pattern", default="", help='A regex for "FEATURE: INTERFACE".')
@click.option("--seconds", default=0.2, show_default=True, help="The duration of each size.")
@click.option("--scale", default=1.0, show_default=True, help="Multiplies the usual sizes.")
@click.option("--history", type=click.Choice(list(generation.HISTORIES)), default="agent")
def main(pattern, seconds, scale, history):
    results_by_feature = {}
    print("| CPU ms | Interface | Small | Usual | Ten times | Growth |\n|---|---|--:|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as directory,
        Testbed(Path(directory), generation.HISTORIES[history]) as testbed,
    ):
        for row in ROWS:
            if not re.search(pattern, f"{row.feature}: {row.interface}", re.IGNORECASE):
                continue
            row = row._replace(sizes=(row.sizes[0], round(row.sizes[1] * scale)))
            sizes = (*row.sizes, 10 * row.sizes[1])
            result = [measure_row(row, testbed, size, seconds) for size in sizes]
            cells, growth = " | ".join(map(_format_cell, result)), result[2][0] / result[1][0]
            print(f"| {row.feature} | {row.interface} | {cells} | {growth:.1f} |", flush=True)
            results_by_feature.setdefault(row.feature, []).append((row, result))
    print("\n| Highest ratio | Interfaces | Usual size | Small | Usual | Ten times | Growth |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for pairs in results_by_feature.values():
        print(_format_summary(*zip(*pairs, strict=True)))


if __name__ == "__main__":
    main()
