"""From the sources in this folder, and the library, to the text of every patch."""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from . import _mail
from ._extraction import Extraction
from ._series import AUTHOR, SERIES, Patch, Series

_HERE = Path(__file__).parent
#: In a ``block.py``, what stands above this line is there only for ruff and mypy.
_CUT = "# ---- appended from here ----\n"
#: The library's name in its messages.
_SELF_REFERENCES = re.compile(r"rocm_accel: |rocm_accel-|, with or without rocm_accel")
_TYPE_IGNORES = re.compile(r" *# type: ignore\S*")


def generate() -> dict[str, str]:
    """Each patch by its path under ``patches/``."""
    texts = {}
    for series in SERIES:
        for number, patch in enumerate(series.patches, 1):
            message = _read(patch, "message.txt")
            block, new_files = _changes(series, patch)
            texts[f"{series.host}/{_mail.file_name(number, message)}"] = _mail.compose(
                message, f"{number}/{len(series.patches)}", patch.target, block, new_files
            )
    return texts


def _changes(series: Series, patch: Patch) -> tuple[str, dict[str, str]]:
    modules = Extraction(f"patch_sources.{patch.source}.module").files()
    files = {f"{patch.package}/{name}": modules[name] for name in sorted(modules)}
    files[patch.target] = _read(patch, "block.py").split(_CUT)[1]
    if series.relative_imports:
        files = {path: _with_relative_imports(text, path, series.host) for path, text in files.items()}
    files[patch.test] = _read(patch, "host_test.py")
    files = {path: _TYPE_IGNORES.sub("", _SELF_REFERENCES.sub("", text)) for path, text in files.items()}
    if leaks := [path for path, text in files.items() if re.search("rocm.accel|patch_sources", text)]:
        raise ValueError(f"{', '.join(leaks)} would name the library, of which a patch knows nothing")
    files = _formatted(files, series)
    block = "\n\n" + files.pop(patch.target)
    notice = f"Copyright 2026 {AUTHOR}.\n{series.licence}"
    header = "".join(f"# {line}".rstrip() + "\n" for line in notice.splitlines())
    return block, {path: f"{header}\n{text}" for path, text in files.items()}


def _read(patch: Patch, name: str) -> str:
    return (_HERE / patch.source / name).read_text(encoding="utf-8")


def _with_relative_imports(text: str, path: str, host: str) -> str:
    depth = path.partition(f"{host}/")[2].count("/") + 1
    return re.sub(rf"\bfrom {host}\b\.?(?=\S* import)", "from " + "." * depth, text)


def _formatted(files: dict[str, str], series: Series) -> dict[str, str]:
    options = ("--isolated", "--no-cache", "--quiet", f"--line-length={series.line_length}")
    with tempfile.TemporaryDirectory() as folder:
        for path, text in files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_text(text, encoding="utf-8")
        for command in (("check", "--select=F401,I", "--fix"), ("format",)):
            subprocess.run([sys.executable, "-m", "ruff", *command, *options, "."], cwd=folder, check=True)
        return {path: Path(folder, path).read_text(encoding="utf-8") for path in files}
