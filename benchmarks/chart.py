"""Draw the README's chart from the first table of docs/performance.md.

python benchmarks/chart.py
"""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
MODELS = {"SmolLM2-135M": "#1f6fb2", "SmolLM2-360M": "#f0a030"}
LONGEST = 6  # a longer bar is cut, and keeps its label

if __name__ == "__main__":
    table = re.search(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    rows = {line.split("|")[1].strip(): re.findall(r"([\d.]+)x", line) for line in table.splitlines()[2:]}
    figure, axes = pyplot.subplots(figsize=(8, 5.2), layout="constrained")
    for index, (model, colour) in enumerate(MODELS.items()):
        ratios = [each[index] for each in rows.values()]
        places = [at + 0.4 * index - 0.2 for at in range(len(rows))]
        bars = axes.barh(
            places, [min(float(each), LONGEST) for each in ratios], 0.38, color=colour, label=model
        )
        axes.bar_label(bars, [f"{each}x" for each in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set(yticks=range(len(rows)), yticklabels=rows, xlim=(0, LONGEST + 0.6))
    axes.set_xlabel(f"Times as fast as vLLM, on two CPU cores (bars end at {LONGEST})")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(DOCS / "race.png", dpi=110)
