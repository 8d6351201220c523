"""Writes figures for the docs."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def save(figure: Figure, path: Path) -> None:
    """With its text as text, and the same bytes for the same data."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pulse"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
    print(f"\nThe plot is {path}.")
