"""Showing an evaluation's report as a table in the terminal, or as a plot."""

from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from longreach_cli.http_client import Json

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROW_TITLES = {"needle": "Depth", "ruler": "Task", "perplexity": "Loss from position"}


def table(report: Json) -> Table:
    """One column for each length."""
    results = report["results"]
    grid = Table(_ROW_TITLES[report["eval"]], *(f"{result['length']:,}" for result in results), box=None)
    if report["eval"] == "perplexity":
        for position in results[-1]["loss"]:
            losses = (result["loss"].get(position) for result in results)
            grid.add_row(position, *("" if loss is None else f"{loss:.3f}" for loss in losses))
        grid.add_row("Perplexity", *(f"{result['perplexity']:.2f}" for result in results))
    else:
        for label in results[0]["scores"]:
            grid.add_row(label, *(_shaded_cell(result["scores"][label]) for result in results))
        grid.add_row("All", *(_shaded_cell(result["score"]) for result in results))
    return grid


def _shaded_cell(score: float) -> Text:
    """The higher the score, the darker the blue."""
    red = round(245 - 200 * score)
    foreground = "white" if score > 0.6 else "black"
    return Text(f"{score:5.0%} ", f"{foreground} on rgb({red},{red // 2 + 122},250)")


def plot(report: Json, path: Path) -> None:
    from matplotlib.figure import Figure  # from the optional `plot` extra

    figure = Figure(figsize=(6, 4.5), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.set_title(report["model"], fontsize=10, parse_math=False)
    if report["eval"] == "perplexity":
        _draw_loss_curves(axes, report)
    else:
        _draw_heat_map(axes, report)
    figure.savefig(path)


def _draw_loss_curves(axes: "Axes", report: Json) -> None:
    for result in report["results"]:
        bin_centers = [int(start) + report["positions_per_bin"] / 2 for start in result["loss"]]
        axes.plot(
            bin_centers, list(result["loss"].values()), marker=".", label=f"{result['length']:,} tokens"
        )
    axes.set(xlabel="Position", ylabel="Loss, in nats a token")
    axes.legend()


def _draw_heat_map(axes: "Axes", report: Json) -> None:
    results = report["results"]
    labels = list(results[0]["scores"])
    percentages = [[100 * result["scores"][label] for result in results] for label in labels]
    image = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    axes.figure.colorbar(image, label="Right, %")
    axes.set_xticks(
        range(len(results)), [f"{result['length']:,}\n{result['score']:.0%}" for result in results]
    )
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="Tokens, and the share right", ylabel=_ROW_TITLES[report["eval"]])
