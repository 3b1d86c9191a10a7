"""Rotary position embedding. A plan's size is the number of elements in the first rotated tensor."""

from __future__ import annotations

from rocm_accel.ops.shared.head_sizes import HEAD_FEATURES
from rocm_accel.routing.op import DTYPE_FEATURES, Feature, Op


def _layout(name: str) -> Feature:
    return Feature(lambda kind: kind.form.layout == name)


OP = Op(
    function="rope",
    backends={
        "aiter": "aiter_hip:AiterRope",
        "triton": "triton_backend:TritonRope",
        "aiter-triton": "aiter_triton:AiterTritonRope",
        "hub": "aiter_triton:HubRope",
        "torch": "pytorch:TorchRope",
    },
    only_when_named=("aiter-triton", "hub"),
    features={
        **DTYPE_FEATURES,
        **HEAD_FEATURES,
        **{layout: _layout(layout) for layout in ("bshd", "sbhd", "bhsd", "thd")},
        "two tensors": Feature(lambda kind: len(kind.heads) > 1),
        "angles": Feature(lambda kind: kind.angles),
        "tables by row": Feature(lambda kind: kind.per_row),
        "packed": Feature(lambda kind: kind.packed),
        "offsets": Feature(lambda kind: kind.offsets, "start offsets"),
        "interleaved": Feature(lambda kind: kind.form.interleaved),
        "partial": Feature(lambda kind: kind.form.width < kind.head_dim),
        "context parallel": Feature(lambda kind: kind.form.cp_size > 1, "context parallelism"),
        "image": Feature(lambda kind: kind.form.image_width, "two-dimensional positions"),
        "packed sequences with cos and sin": Feature(
            lambda kind: kind.packed and not kind.angles, stored=False
        ),
        "packed sequences with a scale": Feature(
            lambda kind: kind.packed and kind.form.scale != 1, stored=False
        ),
        "interleaved pairs written as halves": Feature(
            lambda kind: kind.form.interleaved != kind.form.interleaved_out, stored=False
        ),
        "reversed rotation": Feature(lambda kind: kind.form.reverse, stored=False),
        "a result of another dtype": Feature(lambda kind: kind.out_dtype != kind.dtype, stored=False),
        "a head size that is no power of two": Feature(
            lambda kind: kind.head_dim.bit_count() != 1, stored=False
        ),
        "rotating other than all or half of a head": Feature(
            lambda kind: kind.head_dim not in (kind.form.width, 2 * kind.form.width), stored=False
        ),
    },
)
