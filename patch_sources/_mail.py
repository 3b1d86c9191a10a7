"""Writing a patch as ``git format-patch`` would, with no line of the host in it."""

from __future__ import annotations

import hashlib
import re

from ._series import AUTHOR

#: A hunk without context that starts past the end of its file is appended, by git and by patch.
_PAST_THE_END = 1_000_000
#: Fixed, so that the output depends on the sources alone.
_DATE = "Fri, 25 Dec 2026 00:00:00 +0000"


def file_name(number: int, message: str) -> str:
    words = re.findall(r"\w+", re.sub(r"^\[.*?\]", "", message.partition("\n")[0]))
    return f"{number:04}-{'-'.join(words)}.patch"


def compose(message: str, place: str, target: str, block: str, new_files: dict[str, str]) -> str:
    subject, _, body = message.partition("\n")
    changes = {target: block, **new_files}
    counts = {path: text.count("\n") for path, text in changes.items()}
    width = max(map(len, counts))
    diffs = [
        f"diff --git a/{target} b/{target}\n--- a/{target}\n+++ b/{target}\n"
        f"@@ -{_PAST_THE_END},0 +{_PAST_THE_END + 1},{counts[target]} @@\n{_added(block)}",
        *(
            f"diff --git a/{path} b/{path}\nnew file mode 100644\nindex 0000000..{_blob_id(text)[:7]}\n"
            f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1,{counts[path]} @@\n{_added(text)}"
            for path, text in new_files.items()
        ),
    ]
    return (
        f"From {'0' * 40} Mon Sep 17 00:00:00 2001\n"
        f"From: {AUTHOR} <rocm-accel@example.invalid>\n"
        f"Date: {_DATE}\n"
        f"Subject: [PATCH {place}] {subject}\n{body}---\n"
        + "".join(f" {path:{width}} | {count:3} +\n" for path, count in counts.items())
        + f" {len(counts)} files changed, {sum(counts.values())} insertions(+)\n\n"
        + "".join(diffs)
    )


def _added(text: str) -> str:
    return "".join(f"+{line}\n" for line in text.splitlines())


def _blob_id(text: str) -> str:
    data = text.encode()
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()
