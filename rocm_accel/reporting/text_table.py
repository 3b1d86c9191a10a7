"""Plain-text tables."""

from __future__ import annotations

from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Align the columns on the left. A cell of the last column may hold several lines."""
    lines = [list(header)]
    for *cells, last in rows:
        first, *more = last.split("\n")
        lines.append([*cells, first])
        lines += [[""] * len(cells) + [line] for line in more]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header) - 1)]
    widths.append(len(header[-1]))
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
