"""Attention as ``torch.library`` ops, which ``torch.compile`` keeps in its graphs without looking inside.

Schedules depend on tensor values, so they are made, and the back end is chosen, each time that an op runs.
Importing this package registers the ops.
"""

from rocm_accel.ops.attention.custom_ops import (
    masked,  # noqa: F401
    public,  # noqa: F401
)
