#!/usr/bin/env python3
"""Writes each host's patches from patches/<host>/src/, in git's format but with no line of the host."""

import argparse
import hashlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
AUTHOR = "The rocm_accel authors"
#: The date is fixed, so that the output depends on the sources alone.
DATE = "Sat, 26 Dec 2026 00:00:00 +0000"
#: A hunk without context that starts past the end of its file is appended, by git and by patch.
PAST_THE_END = 1_000_000
#: What comes before this line in a ``block.py`` is there only for ruff and mypy.
BLOCK_START = "# ---- appended from here ----\n"
APACHE = """\
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
"""
LICENCES = {
    "transformer_engine": "# See LICENSE for license information.\n\n",
    "apex": APACHE,
    "transformers": APACHE,
}


class Patch(NamedTuple):
    #: The folder under patches/<host>/src.
    source: str
    #: Where ``module.py`` goes, the file that ``block.py`` is appended to, and where ``host_test.py`` goes.
    module: str
    target: str
    test: str


SERIES = {
    "transformer_engine": (
        Patch(
            "rope",
            "transformer_engine/pytorch/attention/rope_aiter.py",
            "transformer_engine/pytorch/attention/rope.py",
            "tests/pytorch/test_fused_rope_aiter.py",
        ),
        Patch(
            "attention",
            "transformer_engine/pytorch/attention/dot_product_attention/torch_aotriton.py",
            "transformer_engine/pytorch/attention/dot_product_attention/backends.py",
            "tests/pytorch/attention/test_attention_aotriton.py",
        ),
    ),
    "apex": (
        Patch(
            "rope",
            "apex/transformer/functional/fused_rope_aiter.py",
            "apex/transformer/functional/fused_rope.py",
            "tests/L0/run_transformer/test_fused_rope_aiter.py",
        ),
    ),
    "transformers": (
        Patch(
            "attention",
            "src/transformers/integrations/aiter_flash_attention.py",
            "src/transformers/modeling_utils.py",
            "tests/utils/test_aiter_attention.py",
        ),
        Patch(
            "rope",
            "src/transformers/integrations/aiter_rotary.py",
            "src/transformers/integrations/hub_kernels.py",
            "tests/utils/test_aiter_rope.py",
        ),
    ),
}


def compose(host: str, number: int, patch: Patch) -> tuple[str, str]:
    """Return the patch's file name and text."""
    folder = ROOT / "patches" / host / "src" / patch.source
    subject, _, body = (folder / "message.txt").read_text().partition("\n")
    changes = {
        patch.target: "\n\n" + (folder / "block.py").read_text().partition(BLOCK_START)[2],
        patch.module: new_file(host, folder / "module.py"),
        patch.test: new_file(host, folder / "host_test.py"),
    }
    counts = {path: text.count("\n") for path, text in changes.items()}
    width = max(map(len, counts))
    text = (
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001\n"
        f"From: {AUTHOR} <rocm-accel@example.invalid>\n"
        f"Date: {DATE}\n"
        f"Subject: [PATCH {number}/{len(SERIES[host])}] {subject}\n{body}---\n"
        + "".join(f" {path:{width}} | {count:3} +\n" for path, count in counts.items())
        + f" {len(counts)} files changed, {sum(counts.values())} insertions(+)\n\n"
        + "".join(diff(path, added, is_new=path != patch.target) for path, added in changes.items())
    )
    words = re.findall(r"\w+", re.sub(r"^\[.*?\]", "", subject))
    return f"{number:04}-{'-'.join(words)}.patch", text


def new_file(host: str, source: Path) -> str:
    code = re.sub(r"\A# mypy: .*\n", "", source.read_text())
    return f"# Copyright 2026 {AUTHOR}. All rights reserved.\n#\n{LICENCES[host]}{code}"


def diff(path: str, added: str, is_new: bool) -> str:
    lines, data = added.splitlines(), added.encode()
    if is_new:
        blob = hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()
        header, start = f"new file mode 100644\nindex 0000000..{blob[:7]}\n--- /dev/null", 0
    else:
        header, start = f"--- a/{path}", PAST_THE_END
    hunk = f"@@ -{start},0 +{start + 1},{len(lines)} @@\n" + "".join(f"+{line}\n" for line in lines)
    return f"diff --git a/{path} b/{path}\n{header}\n+++ b/{path}\n{hunk}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a patch is stale")
    check = parser.parse_args().check
    wanted = {}
    for host, series in SERIES.items():
        for number, patch in enumerate(series, 1):
            name, text = compose(host, number, patch)
            wanted[ROOT / "patches" / host / name] = text.encode()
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
