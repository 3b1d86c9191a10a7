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
from rocm_accel.measuring import session

_SUFFIXES = (".svg", ".png", ".pdf")
_OUR_COLOURS = ("#c4161c", "#f08a8d")
_PEER_COLOURS = ("#79706e", "#4c78a8", "#72b7b2", "#9d755d", "#b279a2", "#eeca3b", "#54a24b")
_INCHES_A_BAR = 0.2
#: Each case has this much room above it for its name, counted in bars.
_GAP = 1.6


class _Bar(NamedTuple):
    length: float
    text: str


class _Panel(NamedTuple):
    label: str
    #: The bars go by case and contender.
    bars: dict[str, dict[str, _Bar]]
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
    heights = [sum(len(bars) + _GAP for bars in row[0].bars.values()) + 1 for row in rows]
    colours = _colours([name for row in rows for bars in row[0].bars.values() for name in bars])
    # Text stays text, and the same results give the same file.
    style = {"svg.fonttype": "none", "svg.hashsalt": OURS, "text.parse_math": False, "font.size": 9}
    with matplotlib.rc_context(style):
        figure = Figure((10, _INCHES_A_BAR * sum(heights) + 0.7 * len(rows)), layout="constrained")
        grid = figure.add_gridspec(len(rows), height_ratios=heights)
        for number, row in enumerate(rows):
            all_axes = grid[number].subgridspec(1, len(row)).subplots(squeeze=False, sharey=True)[0]
            for axes, panel in zip(all_axes, row, strict=True):
                _draw(axes, panel, colours, is_first=panel is row[0])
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

    def measured(label: str, key: str, with_unit: Callable[[Any], str]) -> _Panel:
        return _Panel(
            label, {case["name"]: _to_scale(case, key, with_unit) for case in steps}, is_ratio=False
        )

    def ratios(label: str, chosen: list[dict[str, Any]], convert: Callable[[float], float]) -> _Panel:
        bars: dict[str, dict[str, _Bar]] = {}
        for case in chosen:
            title = case["name"] if chosen is copies else f"{case['name']} against {case['baseline']}"
            for row in case["results"][1:]:
                if ratio := row["time_over_baseline"]:
                    bars.setdefault(title, {})[row["name"]] = _Bar(convert(ratio), f"{convert(ratio):.2f}")
        return _Panel(label, bars, is_ratio=True)

    rows = [
        [
            measured("Time", "seconds", session.format_seconds),
            measured("Peak memory", "peak_bytes", session.format_memory),
        ],
        [ratios("time over a device copy, which is the ceiling (dashed); lower is better", copies, float)],
        [ratios("speed over the baseline (dashed); higher is better", others, lambda ratio: 1 / ratio)],
    ]
    return [row for row in rows if row[0].bars]


def _to_scale(case: dict[str, Any], key: str, with_unit: Callable[[Any], str]) -> dict[str, _Bar]:
    """Each case has a scale of its own, since on a shared axis a step of seconds would hide the others."""
    values = {row["name"]: row[key] for row in case["results"]}
    longest, baseline = max(value or 0 for value in values.values()), values[case["baseline"]]

    def bar(name: str, value: float) -> _Bar:
        share = f"  ({value / baseline:.0%})" if baseline and name != case["baseline"] else ""
        return _Bar(value / longest, with_unit(value) + share)

    return {name: bar(name, value) if value else _Bar(0, "failed") for name, value in values.items()}


def _colours(names: list[str]) -> dict[str, str]:
    peers = dict.fromkeys(name for name in names if not name.startswith(OURS))
    colours = {name: _PEER_COLOURS[number % len(_PEER_COLOURS)] for number, name in enumerate(peers)}
    return {name: colours.get(name, _OUR_COLOURS[name != OURS]) for name in names}


def _draw(axes: Any, panel: _Panel, colours: dict[str, str], is_first: bool) -> None:
    names: dict[float, str] = {}
    position, longest = 0.0, 1.0
    for case, bars in panel.bars.items():
        places, lengths = [position + n for n in range(len(bars))], [bar.length for bar in bars.values()]
        drawn = axes.barh(places, lengths, color=[colours[name] for name in bars])
        axes.bar_label(drawn, [bar.text for bar in bars.values()], padding=4)
        if panel.is_ratio:
            axes.vlines(1, places[0] - 0.5, places[-1] + 0.5, color="black", linestyle="--", linewidth=0.8)
        if is_first:
            axes.text(0, position - 0.95, case, fontweight="bold", verticalalignment="center")
        names.update(zip(places, bars, strict=True))
        position, longest = position + len(bars) + _GAP, max(longest, *lengths)
    axes.set_yticks(list(names), list(names.values()))
    axes.tick_params(left=False)
    axes.set_ylim(position - _GAP, -_GAP)
    axes.set_xlim(0, 1.4 * longest)
    axes.spines[["top", "right", "left"]].set_visible(False)
    if panel.is_ratio:
        axes.set_xlabel(panel.label)
    else:
        axes.set_title(f"{panel.label}, scaled for each case; shorter is better", loc="left", size=9)
        axes.xaxis.set_visible(False)
        axes.spines["bottom"].set_visible(False)
