"""A report as a table for the terminal, and as a picture."""

from pathlib import Path

from rich.table import Table
from rich.text import Text

from longreach_cli.http_client import Json

_LABELS = {"needle": "Depth", "ruler": "Task", "perplexity": "Loss from position"}


def table(report: Json) -> Table:
    rows, scored = report["results"], report["eval"] != "perplexity"
    grid = Table(_LABELS[report["eval"]], *(f"{row['length']:,}" for row in rows), box=None)
    if scored:
        for label in rows[0]["scores"]:
            grid.add_row(label, *(_cell(row["scores"][label]) for row in rows))
        grid.add_row("All", *(_cell(row["score"]) for row in rows))
    else:
        for start in rows[-1]["loss"]:
            grid.add_row(
                start, *(f"{row['loss'][start]:.3f}" if start in row["loss"] else "" for row in rows)
            )
        grid.add_row("Perplexity", *(f"{row['perplexity']:.2f}" for row in rows))
    return grid


def _cell(score: float) -> Text:
    shade = round(245 - 200 * score)
    return Text(
        f"{score:5.0%} ", f"{'white' if score > 0.6 else 'black'} on rgb({shade},{shade // 2 + 122},250)"
    )


def draw(report: Json, path: Path) -> None:
    from matplotlib.figure import Figure  # an optional extra

    figure, rows = Figure(figsize=(6, 4.5), dpi=110, layout="constrained"), report["results"]
    axes = figure.subplots()
    axes.set_title(report["model"], fontsize=10, parse_math=False)
    if report["eval"] == "perplexity":
        for row in rows:
            middles = [int(start) + report["positions_per_bin"] / 2 for start in row["loss"]]
            axes.plot(middles, list(row["loss"].values()), marker=".", label=f"{row['length']:,} tokens")
        axes.set(xlabel="Position", ylabel="Loss, in nats a token")
        axes.legend()
    else:
        labels = list(rows[0]["scores"])
        cells = [[100 * row["scores"][label] for row in rows] for label in labels]
        figure.colorbar(axes.imshow(cells, cmap="Blues", vmin=0, vmax=100, aspect="auto"), label="Right, %")
        axes.set_xticks(range(len(rows)), [f"{row['length']:,}\n{row['score']:.0%}" for row in rows])
        axes.set_yticks(range(len(labels)), labels)
        axes.set(xlabel="Tokens, and the share right", ylabel=_LABELS[report["eval"]])
    figure.savefig(path)
