"""Why a back end does not run a call. The code decides what happens, and the text is for people."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Code(enum.Enum):
    #: The call is outside what the back end gets right.
    UNSUPPORTED = enum.auto()
    #: The back end needs another device, library or setting.
    UNAVAILABLE = enum.auto()
    NOT_INSTALLED = enum.auto()
    #: An unrelated package has the library's name.
    WRONG_PACKAGE = enum.auto()
    TOO_OLD = enum.auto()
    #: It is installed, but importing or binding it showed that it cannot serve.
    LOAD_FAILED = enum.auto()
    #: It gave a wrong result, raised, crashed or hung when it was tried.
    FAILED = enum.auto()
    #: It would start a build, which only naming the back end allows.
    NOT_BUILT = enum.auto()
    #: It would be right, but has a cost that only a user or a plan may accept.
    OPT_IN = enum.auto()
    #: The host's own code is as good.
    NO_GAIN = enum.auto()
    #: The settings, the plan or the model itself chose otherwise.
    CHOSEN = enum.auto()


class Reason(NamedTuple):
    code: Code
    #: The text names the offending value, but never a length: the report keeps each distinct text.
    text: str
    #: The remedy says what the user can do. It follows the text's own semicolon, or else a colon.
    remedy: str = ""

    def __str__(self) -> str:
        separator = " " if self.text.endswith(";") else ": "
        return f"{self.text}{separator}{self.remedy}" if self.remedy else self.text


def unsupported(text: str, remedy: str = "") -> Reason:
    return Reason(Code.UNSUPPORTED, text, remedy)


def unavailable(text: str, remedy: str = "") -> Reason:
    return Reason(Code.UNAVAILABLE, text, remedy)


def opt_in(text: str) -> Reason:
    return Reason(Code.OPT_IN, text)


def no_gain(text: str) -> Reason:
    return Reason(Code.NO_GAIN, text)


NEEDS_AMD_GPU = unavailable("needs an AMD GPU")


class Unusable(Exception):
    """Loading a back end showed that it cannot serve."""

    def __init__(self, text: str, remedy: str = "", code: Code = Code.LOAD_FAILED) -> None:
        super().__init__(text, remedy, code)
        self.reason = Reason(code, text, remedy)

    def __str__(self) -> str:
        return str(self.reason)


class UsageError(Exception):
    """A mistake in a command's arguments, which deserves a message and not a traceback."""
