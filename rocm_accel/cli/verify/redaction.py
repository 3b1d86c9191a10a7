"""Taking what identifies a person or a machine out of text that is meant for a bug report."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import socket


def redact(text: str) -> str:
    home = os.path.expanduser("~").rstrip("/")
    # A home that is a link has two spellings. The longer goes first, since it may hold the other.
    for folder in sorted({home, os.path.realpath(home or "/")} - {"", "/"}, key=len, reverse=True):
        text = re.sub(rf"{re.escape(folder)}(?![\w.-])", "~", text)
    text = re.sub(r"/(?:home|Users|users)/[^/\s]+", "~", text)
    names = {socket.gethostname(): "HOSTNAME", os.path.basename(home): "USER"}
    with contextlib.suppress(KeyError, OSError):
        names[getpass.getuser()] = "USER"
    for name, stand_in in names.items():
        if name:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", stand_in, text)
    return text
