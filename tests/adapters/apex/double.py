"""A double of Apex's RoPE module, in both of its class layouts, and of the extension behind it."""

import importlib
import sys
import types
from collections import Counter

import torch

from tests.formulas import rotate

MODULE = "apex.transformer.functional.fused_rope"
EXTENSION = "fused_rotary_positional_embedding"
#: The suffix of each public function, its class, and its parameters after ``t``.
_VARIANTS = {
    "": ("FusedRoPEFunc", "freqs, transpose_output_memory=False"),
    "_cached": ("FusedRoPECachedFunc", "cos_, sin_, transpose_output_memory=False"),
    "_thd": ("FusedRoPETHDFunc", "cu_seqlens, freqs"),
    "_2d": ("FusedRoPE2DFunc", "img_h, img_w, cos_h, sin_h, cos_w, sin_w"),
}
_BACKWARD = """
 @staticmethod
 def backward(ctx, grad): return kernels.backward(grad, *ctx.saved_tensors, False), None, None"""


def plain(t, freqs):
    return rotate(t, freqs.to(t.dtype).cos(), freqs.to(t.dtype).sin(), width=freqs.shape[-1])


def _plain_backward(grad, freqs, transpose):
    return torch.func.vjp(lambda t: plain(t, freqs), grad)[1](grad)[0]


def cached(t, cos, sin):
    return rotate(t, cos, sin, width=cos.shape[-1])


def packed(t, cu_seqlens, freqs):
    return torch.cat([plain(x, freqs[: len(x), 0]) for x in t.split(cu_seqlens.diff().tolist())])


def image(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w):
    by_row, by_column = t.unflatten(1, (img_h, img_w)).chunk(2, -1)
    halves = (
        rotate(by_row, cos_h[:, :img_h, None], sin_h[:, :img_h, None]),
        rotate(by_column, cos_w[:, None, :img_w], sin_w[:, None, :img_w]),
    )
    return torch.cat(halves, -1).flatten(1, 2)


def extension():
    """No checks, like Apex's AITER path, and a backward for sbhd only. ``calls`` counts the kernels' use."""
    module = types.ModuleType(EXTENSION)
    module.calls = Counter()
    kernels = {
        "forward": lambda t, freqs, _: plain(t, freqs),
        "backward": _plain_backward,
        "forward_cached": lambda t, cos, sin, _: cached(t, cos, sin),
        "forward_thd": packed,
        "forward_2d": lambda t, *tables: image(t.flatten(1, 2), *t.shape[1:3], *tables),
    }
    for name, kernel in kernels.items():
        setattr(module, name, lambda *a, name=name, kernel=kernel: module.calls.update([name]) or kernel(*a))
    return module


def source(subclasses):
    """With ``subclasses``, as from ROCm's 1.7: stubs, and a class for each back end that each call picks."""
    lines = ["import torch", f"import {EXTENSION} as kernels", "AITER_ROPE_BACKEND = False" * subclasses]
    for suffix, (name, parameters) in _VARIANTS.items():
        arguments = parameters.replace("=False", "")
        kernel_arguments = arguments.replace("img_h, img_w,", "")
        first = "t.unflatten(1, (img_h, img_w))" if suffix == "_2d" else "t"
        works = f"return kernels.forward{suffix}({first}, {kernel_arguments})"
        if not suffix:
            # As in FusedRoPEFuncApex of Apex's apex/transformer/functional/fused_rope.py.
            works = f"ctx.save_for_backward(freqs); {works}{_BACKWARD}"
        classes = [(name, "torch.autograd.Function", "raise ValueError('stub')" if subclasses else works)]
        classes += [(name + path, name, works) for path in ("Apex", "Aiter") if subclasses]
        for own, base, body in classes:
            lines += [
                f"class {own}({base}):",
                " @staticmethod",
                f" def forward(ctx, t, {parameters}): {body}",
            ]
        chosen = f"({name}Aiter if AITER_ROPE_BACKEND else {name}Apex)" if subclasses else name
        lines += [f"def fused_apply_rotary_pos_emb{suffix}(t, {parameters}):"]
        lines += [f" return {chosen}.apply(t, {arguments})"]
    return "\n".join(lines)


def install(folder, text):
    """An ``apex`` package that holds nothing but this module."""
    package = folder
    for name in MODULE.split(".")[:-1]:
        package /= name
        package.mkdir()
        (package / "__init__.py").touch()
    (package / "fused_rope.py").write_text(text)
    importlib.invalidate_caches()


def forget():
    for name in [name for name in sys.modules if name.partition(".")[0] == "apex"]:
        del sys.modules[name]
