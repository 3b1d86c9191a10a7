import torch

# ---- appended from here ----
# On ROCm, the autograd classes above give way to subclasses that guard each call to AITER.
if torch.version.hip is not None:
    from apex.transformer.functional.aiter_rope import guarded_names

    globals().update(guarded_names(globals()))
