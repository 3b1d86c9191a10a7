"""What routing knows of a step. Whether one model's step can be replayed is for its adapter to find out."""

from __future__ import annotations

from typing import NamedTuple

import torch


class NotReplayed(Exception):
    """Its arguments are a reason for the report, and perhaps a remedy."""


class DecodeCall(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    def kind(self) -> DecodeCall:
        return self

    def size(self) -> int:
        return 1
