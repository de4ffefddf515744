"""Markdown on standard output, and progress on standard error."""

import sys
from collections.abc import Sequence


def progress(message: str) -> None:
    print(f"... {message}", file=sys.stderr, flush=True)


def paragraph(text: str) -> None:
    print(f"{text}\n", flush=True)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Padded, so that it also reads well in a terminal."""
    cells = [[str(cell).replace("|", r"\|") for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in cells)
    paragraph("\n".join(f"| {line} |" for line in lines))


def at_least(value: float, target: float, unit: str = "") -> str:
    return f"≥ {target:.3g}{unit}: {'met' if value >= target else 'MISSED'}"


def at_most(value: float, target: float, unit: str = "") -> str:
    return f"≤ {target:.3g}{unit}: {'met' if value <= target else 'MISSED'}"
