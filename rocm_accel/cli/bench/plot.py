"""The benchmark as a chart."""

from __future__ import annotations

import importlib.util
import io
from pathlib import Path
from typing import Any

from rocm_accel.benchmarks.peers import OURS
from rocm_accel.cli import errors
from rocm_accel.cli.errors import UsageError

_FORMATS = ("svg", "png", "pdf")
_OUR_COLOURS = ("#c4161c", "#f08a8d")
_PEER_COLOURS = ("#4c78a8", "#72b7b2", "#9d755d", "#b279a2", "#eeca3b", "#54a24b", "#79706e")
_INCHES_A_BAR = 0.2


class Chart:
    def __init__(self, path: Path) -> None:
        """Made before the benchmark runs, so that a mistake does not cost its time."""
        self._path, self._format = path, path.suffix.lower().lstrip(".")
        if self._format not in _FORMATS:
            raise UsageError(f"--plot takes a file that ends in .{', .'.join(_FORMATS)}, not {path.name!r}")
        if importlib.util.find_spec("matplotlib") is None:
            raise UsageError("--plot needs matplotlib: pip install matplotlib")
        errors.check_writable(path)

    def write(self, results: dict[str, Any]) -> None:
        import matplotlib
        from matplotlib.figure import Figure

        groups = {is_copy: _bars(results["cases"], is_copy) for is_copy in (True, False)}
        panels = {is_copy: cases for is_copy, cases in groups.items() if cases}
        if not panels:
            raise UsageError(f"no case gave a time to compare, so {self._path} was not drawn")
        heights = [sum(len(bars) + 1 for bars in cases.values()) + 1 for cases in panels.values()]
        colours = _colours([name for cases in panels.values() for bars in cases.values() for name in bars])
        # Text stays text, and the same results give the same file.
        style = {"svg.fonttype": "none", "svg.hashsalt": OURS, "text.parse_math": False, "font.size": 9}
        with matplotlib.rc_context(style):
            figure = Figure((8, _INCHES_A_BAR * sum(heights) + 0.7 * len(panels)), layout="constrained")
            all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
            for axes, (is_copy, cases) in zip(all_axes, panels.items(), strict=True):
                _draw(axes, cases, colours, is_copy)
            sizes = ", tiny sizes" if results["small"] else ""
            figure.suptitle(f"Measured on {results['device']} ({results['dtype']}{sizes})", fontweight="bold")
            content = io.BytesIO()
            metadata = {"Date": None} if self._format == "svg" else None
            figure.savefig(content, format=self._format, dpi=150, metadata=metadata)
        errors.write(self._path, content.getvalue())


def _bars(cases: list[dict[str, Any]], is_copy: bool) -> dict[str, dict[str, float]]:
    """By case and contender: the time over a copy's, or else the speed over the baseline's."""
    by_case = {}
    for case in cases:
        if (case["baseline"] == "copy") == is_copy:
            ratios = {row["name"]: row["time_over_baseline"] for row in case["results"][1:]}
            label = case["name"] if is_copy else f"{case['name']}\nagainst {case['baseline']}"
            by_case[label] = {
                name: ratio if is_copy else 1 / ratio for name, ratio in ratios.items() if ratio
            }
    return {label: bars for label, bars in by_case.items() if bars}


def _colours(names: list[str]) -> dict[str, str]:
    peers = dict.fromkeys(name for name in names if not name.startswith(OURS))
    colours = {name: _PEER_COLOURS[number % len(_PEER_COLOURS)] for number, name in enumerate(peers)}
    return {name: colours.get(name, _OUR_COLOURS[name != OURS]) for name in names}


def _draw(axes: Any, cases: dict[str, dict[str, float]], colours: dict[str, str], is_copy: bool) -> None:
    position, middles = 0, []
    for bars in cases.values():
        places = range(position, position + len(bars))
        drawn = axes.barh(places, list(bars.values()), color=[colours[name] for name in bars])
        axes.bar_label(drawn, [f"{value:.2f}  {name}" for name, value in bars.items()], padding=8, fontsize=8)
        middles.append((places[0] + places[-1]) / 2)
        position += len(bars) + 1
    axes.axvline(1, color="black", linestyle="--", linewidth=0.8)
    axes.set_yticks(middles, list(cases))
    axes.set_ylim(position - 1, -1)
    axes.set_xlim(0, 1.35 * max(1, *(value for bars in cases.values() for value in bars.values())))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        "time over a device copy, which is the ceiling (dashed); lower is better"
        if is_copy
        else "speed over the baseline (dashed); higher is better"
    )
