"""Head sizes as features. Kernels are built for a few sizes, and serve the others by padding."""

from __future__ import annotations

from rocm_accel.routing.op import Feature

HEAD_FEATURES = {
    "heads to 64": Feature(lambda kind: kind.widest_head <= 64),
    "heads to 128": Feature(lambda kind: 64 < kind.widest_head <= 128),
    "heads to 256": Feature(lambda kind: 128 < kind.widest_head <= 256),
    "heads over 256": Feature(
        lambda kind: kind.widest_head > 256, "heads of {kind.widest_head} (at most 256)"
    ),
}
