"""The benchmark as a chart."""

from __future__ import annotations

import importlib.util
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rocm_accel.benchmarks.comparison import OURS
from rocm_accel.cli import errors
from rocm_accel.cli.errors import UsageError

_SUFFIXES = (".svg", ".png", ".pdf")
_OUR_COLOURS = ("#c4161c", "#f08a8d")
_PEER_COLOURS = ("#79706e", "#4c78a8", "#72b7b2", "#9d755d", "#b279a2", "#eeca3b", "#54a24b")
_INCHES_A_BAR = 0.2


class _Panel(NamedTuple):
    label: str
    #: The bars go by case and contender. A contender that gave no result has None.
    bars: dict[str, dict[str, float | None]]
    #: Ratios get a dashed line at 1.
    is_ratio: bool


def check(path: Path) -> None:
    """This comes before the benchmark runs, so that a mistake does not cost its time."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--plot takes a file that ends in {', '.join(_SUFFIXES)}, not {path.name!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: pip install matplotlib")
    errors.check_writable(path)


def write(path: Path, results: dict[str, Any]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    if not (rows := _panels(results["cases"])):
        raise UsageError(f"no case gave a time to compare, so {path} was not drawn")
    heights = [sum(len(bars) + 1 for bars in row[0].bars.values()) + 1 for row in rows]
    colours = _colours([name for row in rows for bars in row[0].bars.values() for name in bars])
    # Text stays text, and the same results give the same file.
    style = {"svg.fonttype": "none", "svg.hashsalt": OURS, "text.parse_math": False, "font.size": 9}
    with matplotlib.rc_context(style):
        figure = Figure((10, _INCHES_A_BAR * sum(heights) + 0.7 * len(rows)), layout="constrained")
        grid = figure.add_gridspec(len(rows), height_ratios=heights)
        for number, row in enumerate(rows):
            all_axes = grid[number].subgridspec(1, len(row)).subplots(squeeze=False, sharey=True)[0]
            for axes, panel in zip(all_axes, row, strict=True):
                _draw(axes, panel, colours)
        sizes = ", tiny sizes" if results["small"] else ""
        figure.suptitle(f"Measured on {results['device']} ({results['dtype']}{sizes})", fontweight="bold")
        content, kind = io.BytesIO(), path.suffix.lower().lstrip(".")
        figure.savefig(content, format=kind, dpi=150, metadata={"Date": None} if kind == "svg" else None)
    errors.write(path, content.getvalue())


def _panels(cases: list[dict[str, Any]]) -> list[list[_Panel]]:
    """A case whose memory was measured shows it beside its time, and the others show ratios."""
    steps = [case for case in cases if any(row["peak_bytes"] for row in case["results"])]
    copies = [case for case in cases if case not in steps and case["baseline"] == "copy"]
    others = [case for case in cases if case not in steps and case not in copies]

    def absolute(label: str, key: str, unit: float) -> _Panel:
        bars = {c["name"]: {r["name"]: r[key] and r[key] / unit for r in c["results"]} for c in steps}
        return _Panel(label, bars, is_ratio=False)

    def ratios(label: str, chosen: list[dict[str, Any]], convert: Callable[[float], float]) -> _Panel:
        bars: dict[str, dict[str, float | None]] = {}
        for case in chosen:
            title = case["name"] if chosen is copies else f"{case['name']}\nagainst {case['baseline']}"
            for row in case["results"][1:]:
                if ratio := row["time_over_baseline"]:
                    bars.setdefault(title, {})[row["name"]] = convert(ratio)
        return _Panel(label, bars, is_ratio=True)

    rows = [
        [
            absolute("time in ms; lower is better", "seconds", 1e-3),
            absolute("peak memory in GiB; lower is better", "peak_bytes", 2**30),
        ],
        [ratios("time over a device copy, which is the ceiling (dashed); lower is better", copies, float)],
        [ratios("speed over the baseline (dashed); higher is better", others, lambda ratio: 1 / ratio)],
    ]
    return [row for row in rows if row[0].bars]


def _colours(names: list[str]) -> dict[str, str]:
    peers = dict.fromkeys(name for name in names if not name.startswith(OURS))
    colours = {name: _PEER_COLOURS[number % len(_PEER_COLOURS)] for number, name in enumerate(peers)}
    return {name: colours.get(name, _OUR_COLOURS[name != OURS]) for name in names}


def _draw(axes: Any, panel: _Panel, colours: dict[str, str]) -> None:
    position, middles, longest = 0, [], 1.0
    for bars in panel.bars.values():
        places, lengths = range(position, position + len(bars)), [value or 0 for value in bars.values()]
        drawn = axes.barh(places, lengths, color=[colours[name] for name in bars])
        texts = [f"{value:.{2 if panel.is_ratio else 1}f}" if value else "failed" for value in bars.values()]
        labels = [f"{text}  {name}" for text, name in zip(texts, bars, strict=True)]
        axes.bar_label(drawn, labels, padding=8, fontsize=8)
        middles.append((places[0] + places[-1]) / 2)
        position, longest = position + len(bars) + 1, max(longest, *lengths)
    if panel.is_ratio:
        axes.axvline(1, color="black", linestyle="--", linewidth=0.8)
    axes.set_yticks(middles, list(panel.bars))
    axes.set_ylim(position - 1, -1)
    axes.set_xlim(0, 1.35 * longest)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(panel.label)
