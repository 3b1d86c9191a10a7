"""Apex's four kinds of RoPE in neutral terms."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from rocm_accel.adapters.apex import rope_checks
from rocm_accel.adapters.guards import route_to_host
from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.rope_function import Translation, route_apply
from rocm_accel.adapters.signature import Arguments, Signature
from rocm_accel.ops.rope.call import RopeCall, RopeForm
from rocm_accel.routing import router
from rocm_accel.routing.router import Route

HOST = "apex"
_IMAGE_TABLES = ("cos_h", "sin_h", "cos_w", "sin_w")


def patch(module: ModuleType, patches: Patches) -> None:
    for base, (translate, parameters) in VARIANTS.items():
        # From ROCm's 1.7 the base class is a stub, and each call picks one of two subclasses.
        for name in [base + path for path in ("Apex", "Aiter") if hasattr(module, base + path)] or [base]:
            forward = getattr(getattr(module, name, None), "forward", None)
            route_apply(
                HOST, module, name, Signature(forward, f"{name}.forward", parameters), translate, patches
            )


def _dense(arguments: Arguments) -> Translation | Route:
    t, batch_outermost = arguments["t"], arguments["transpose_output_memory"]
    tables = {name: arguments[name] for name in (("freqs",) if "freqs" in arguments else ("cos_", "sin_"))}
    rope_checks.check_dense(t, **tables)
    cos, sin = next(iter(tables.values())), tables.get("sin_")
    if route := _route_to_host(t, cos, sin):
        return route
    form, order = RopeForm("sbhd", cos.shape[3]), (1, 0, 2, 3) if batch_outermost else (0, 1, 2, 3)
    return Translation(
        [RopeCall.of((t,), _rows(cos), None if sin is None else _rows(sin), form, t.dtype, order)]
    )


def _packed(arguments: Arguments) -> Translation | Route:
    t, bounds, freqs = arguments["t"], arguments["cu_seqlens"], arguments["freqs"]
    rope_checks.check_packed(t, bounds, freqs)
    if route := _route_to_host(t, freqs, bounds):
        return route
    if len(bounds) < 2:
        return router.leave(HOST, "rope", "there is nothing to compute")
    form = RopeForm("thd", freqs.shape[3])
    return Translation([RopeCall.of((t,), _rows(freqs), None, form, t.dtype, (0, 1, 2), bounds.contiguous())])


def _image(arguments: Arguments) -> Translation | Route:
    t, height, width = arguments["t"], arguments["img_h"], arguments["img_w"]
    tables = {name: arguments[name] for name in _IMAGE_TABLES}
    rope_checks.check_image(t, height, width, **tables)
    if route := _route_to_host(t, *tables.values()):
        return route
    if t.shape[3] % 2:
        return router.leave_or_raise(HOST, "rope", f"heads of {t.shape[3]} have no two halves")
    cos, sin = (
        torch.cat((tables[f"{name}_h"][0, :height, 0], tables[f"{name}_w"][0, :width, 0])).detach()
        for name in ("cos", "sin")
    )
    form = RopeForm("bshd", t.shape[3] // 2, image_width=width)
    return Translation([RopeCall.of((t,), cos, sin, form, t.dtype, (0, 1, 2, 3))])


def _route_to_host(t: Tensor, table: Tensor, *others: Tensor | None) -> Route | None:
    if route := route_to_host(HOST, "rope", (t, table, *others)):
        return route
    if not t.numel() or not table.numel():
        return router.leave(HOST, "rope", "there is nothing to compute")
    if table.shape[3] % 2:
        return router.leave_or_raise(HOST, "rope", f"{table.shape[3]} rotated channels do not make pairs")
    if any(x is not None and x.device != t.device for x in (table, *others)):
        return router.leave_or_raise(HOST, "rope", "the tensors are on different devices")
    return None


def _rows(table: Tensor) -> Tensor:
    """Gives [positions, columns]. Apex gives its tables no gradient."""
    return (table.detach() if table.requires_grad else table).squeeze((1, 2))


VARIANTS: dict[str, tuple[Callable[[Arguments], Translation | Route], tuple[str, ...]]] = {
    "FusedRoPEFunc": (_dense, ("t", "freqs", "transpose_output_memory")),
    "FusedRoPECachedFunc": (_dense, ("t", "cos_", "sin_", "transpose_output_memory")),
    "FusedRoPETHDFunc": (_packed, ("t", "cu_seqlens", "freqs")),
    "FusedRoPE2DFunc": (_image, ("t", "img_h", "img_w", *_IMAGE_TABLES)),
}
