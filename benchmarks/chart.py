"""Draw the README's chart from the first table of docs/performance.md.

python benchmarks/chart.py
"""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
MODEL_COLOURS = {"SmolLM2-135M": "#1f6fb2", "SmolLM2-360M": "#f0a030"}  # in the order of the table's columns
MAX_BAR = 6  # a longer bar is cut, and keeps its label


def read_ratios() -> dict[str, list[str]]:
    """For each workload, one ratio for each model, as the table writes it."""
    table = re.search(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    rows = table.splitlines()[2:]
    return {row.split("|")[1].strip(): re.findall(r"([\d.]+)x", row) for row in rows}


def main() -> None:
    ratios_by_workload = read_ratios()
    rows = range(len(ratios_by_workload))
    figure, axes = pyplot.subplots(figsize=(8, 5.2), layout="constrained")
    for column, (model, colour) in enumerate(MODEL_COLOURS.items()):
        ratios = [by_model[column] for by_model in ratios_by_workload.values()]
        positions = [row + 0.4 * column - 0.2 for row in rows]
        lengths = [min(float(ratio), MAX_BAR) for ratio in ratios]
        bars = axes.barh(positions, lengths, 0.38, color=colour, label=model)
        axes.bar_label(bars, [f"{ratio}x" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set(yticks=rows, yticklabels=ratios_by_workload, xlim=(0, MAX_BAR + 0.6))
    axes.set_xlabel(f"Times as fast as vLLM, on two CPU cores (bars end at {MAX_BAR})")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(DOCS / "race.png", dpi=110)


if __name__ == "__main__":
    main()
