#!/usr/bin/env python3
"""Writes patches/ from patch_sources/ and the library. Needs ruff."""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from patch_sources._generation import generate  # noqa: E402


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a patch is stale")
    check = parser.parse_args().check
    wanted = {ROOT / "patches" / name: text.encode() for name, text in generate().items()}
    present = {path: path.read_bytes() for path in ROOT.glob("patches/*/*.patch")}
    stale = sorted(path for path in {*wanted, *present} if wanted.get(path) != present.get(path))
    for path in stale:
        if check:
            print(f"{path.relative_to(ROOT)} is stale: run scripts/make_patches.py", file=sys.stderr)
        elif path in wanted:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(wanted[path])
        else:
            path.unlink()
    return int(check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
