"""Replaying a model's one-token step as a graph."""

from __future__ import annotations

from rocm_accel.routing.op import DTYPE_FEATURES, Op

OP = Op(function="", backends={"graph": "graph:GraphDecode"}, features=DTYPE_FEATURES)
