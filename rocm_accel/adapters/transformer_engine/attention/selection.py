"""Steering TE's choice of attention path, so that calls which it cannot fuse reach our kernels.

Such a call is "rescued": TE is told that its fused path applies, and its own kernel is then no fallback.
So everything that could go wrong is ruled out here, before TE acts on the answer.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.adapters.signature import is_default
from rocm_accel.adapters.transformer_engine.attention import layer_inputs, options
from rocm_accel.adapters.transformer_engine.attention.layer_inputs import Geometry, LayerInputs
from rocm_accel.adapters.transformer_engine.attention.options import Heads, Masking
from rocm_accel.adapters.transformer_engine.locations import HOST, fused_kernels, home_of
from rocm_accel.ops.attention import launches, runner
from rocm_accel.ops.attention.call import FULL, AttentionCall, Uncut
from rocm_accel.ops.attention.masking import uncut_schedule
from rocm_accel.ops.attention.pieces import aligned_span
from rocm_accel.ops.attention.schedules import dense_schedule, packed_schedule
from rocm_accel.routing import router
from rocm_accel.routing.op import Baseline
from rocm_accel.system.versions import is_outside

#: These fields of TE's ``AttentionParams`` are honoured or harmless. Any other must have its default.
_KNOWN_FIELDS = frozenset(
    """qkv_type qkv_dtype nominal_dtype qkv_layout batch_size num_heads num_gqa_groups max_seqlen_q
    max_seqlen_kv num_tokens_q num_tokens_kv head_dim_qk head_dim_v attn_mask_type window_size
    bottom_right_diagonal alibi_slopes_shape core_attention_bias_type core_attention_bias_shape
    core_attention_bias_requires_grad pad_between_seqs attention_dropout context_parallel cp_comm_type cp_size
    cp_size_a2a deterministic is_training fp8 fp8_meta softmax_type return_max_logit cuda_graph softmax_scale
    checkpoint_core_attention device requires_backward""".split()  # noqa: SIM905
)
#: These schemes of context parallelism take thd only in these releases of TE. The others always take it.
_TAKES_THD = {"all_gather": ">=2.18", "a2a+p2p": ">=2.19"}
#: A bool says whether a call is rescued. A text says why it stays with TE even if a back end is named.
Verdict = bool | str


class Selection:
    """TE asks again whenever a layer's parameters differ from the last, so the latest verdict holds."""

    def __init__(self, unknown_parameters: Sequence[str]) -> None:
        #: Any unknown parameter of a kernel call bars all rescues, since its value shows only after one.
        self._unknown_parameters = unknown_parameters
        self._cache = home_of("_attention_backends")._attention_backends
        kernels = fused_kernels()
        self._fused = kernels["CK" if "CK" in kernels else "F16_arbitrary_seqlen"]
        #: The masking is None under context parallelism, whose steps have masks of their own.
        self._verdicts: dict[Heads, dict[Masking | None, Verdict]] = {}
        self._settings: object = None
        self._ever_rescued: set[tuple[Heads, Masking | None]] = set()
        #: The inputs are None except while a layer runs.
        self._inputs: LayerInputs | None = None
        #: TE's latest answer holds only while ``why_rescue_differs`` gives this result for this geometry.
        self._assumed: tuple[Geometry, str | None] | None = None
        self._count_fallback: Callable[[], object] | None = None
        self._is_counted = True
        #: This belongs to the latest call of a layer.
        self.has_rescued = False

    def forget(self) -> None:
        self._cache["backend_selection_requires_update"] = True

    def verdict(self, heads: Heads, masking: Masking) -> Verdict:
        # A checkpoint's recomputation skips the selector, whose latest verdict may be another layer's.
        if self._inputs is None and not self._ever_rescued.isdisjoint([(heads, masking), (heads, None)]):
            return True
        verdicts = self._verdicts.get(heads, {})
        return verdicts.get(masking, verdicts.get(None, False))

    def has_rescued_in_steps(self, heads: Heads) -> bool:
        """Tell whether such a call was rescued under context parallelism, which cuts it into steps."""
        return (heads, None) in self._ever_rescued

    @torch.compiler.disable
    def enter_layer(self, inputs: LayerInputs) -> None:
        """Note the mask and bias of a ``DotProductAttention`` call, which TE's selector is not given."""
        self._inputs, self._is_counted = inputs, False
        if self._settings is not router.settings():
            self._settings = router.settings()
            self.forget()
        elif self._assumed and self._assumed[1] != layer_inputs.why_rescue_differs(inputs, self._assumed[0]):
            self.forget()

    @torch.compiler.disable
    def leave_layer(self, has_run: bool) -> None:
        if has_run:
            self._count()
        self._inputs, self._is_counted = None, True

    @torch.compiler.disable
    def revise(self, params: Any, answer: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return TE's answer, or one that sends the call down its fused path."""
        self._assumed = self._count_fallback = None
        if params is None or len(answer) != 6:
            return answer
        use_flash, _, use_fused, _, _, available = answer
        heads, masking = _describe(params)
        if use_fused:
            verdict: Verdict = why_not_deterministic(params.deterministic and params.is_training) or False
        else:
            self._count_fallback = self._fallback(params, heads, masking, use_flash)
            verdict = self._count_fallback is None
        if params.context_parallel:
            self._verdicts[heads] = {None: verdict}
        elif use_fused or verdict:
            self._verdicts.setdefault(heads, {})[masking] = verdict
        self._count()
        if verdict is not True:
            return answer
        self._ever_rescued.add((heads, None if params.context_parallel else masking))
        return False, answer[1], True, self._fused, False, [available[0], True, *available[2:]]

    def _count(self) -> None:
        if self._count_fallback is not None and not self._is_counted:
            self._is_counted = True
            self._count_fallback()

    def _fallback(
        self, params: Any, heads: Heads, masking: Masking, use_flash: bool
    ) -> Callable[[], object] | None:
        """Return None if the call is rescued, and otherwise a function that counts it as TE's."""
        device = getattr(params, "device", None) or torch.empty(0, device=torch.cuda.current_device()).device
        if by_design := router.why_unrouted(device) or _why_left(params, use_flash):
            return lambda: router.leave(HOST, "attention", by_design)
        reason = _why_no_rescue(params, heads, masking)
        if self._unknown_parameters:
            reason = f"this TE's fused attention takes {self._unknown_parameters[0]}, which is unknown to us"
        top_left = masking.is_top_left(getattr(params, "bottom_right_diagonal", True))
        lengths = params.max_seqlen_q, params.max_seqlen_kv
        geometry = Geometry(device, *lengths, masking.window, top_left, masking.padded, heads.format == "thd")
        if reason:
            return lambda: router.leave_or_raise(HOST, "attention", reason)
        whole = _outline(params, heads, masking, geometry)
        uncut = uncut_schedule(whole.query.shape[-3], whole.key.shape[-3], masking.window, Uncut())
        route = runner.find_uncut(HOST, whole, uncut if masking.padded else None, Baseline.UNFUSED)
        geometry = geometry._replace(reads_lengths=masking.padded and route is None)
        difference = layer_inputs.why_rescue_differs(self._inputs or LayerInputs(), geometry)
        self._assumed = geometry, difference
        if difference:
            return lambda: router.leave_or_raise(HOST, "attention", difference)
        route = route or router.find(HOST, "attention", _likely_calls(params, whole, geometry))
        return None if route.backend else route.count


def why_not_deterministic(asked: bool) -> str | None:
    if asked and not torch.are_deterministic_algorithms_enabled():
        return (
            "TE asks for determinism: call torch.use_deterministic_algorithms(True), which our kernels follow"
        )
    return None


def _describe(params: Any) -> tuple[Heads, Masking]:
    grouped = params.num_heads != params.num_gqa_groups
    layout = options.format_of(params.qkv_layout)
    heads = Heads(params.qkv_dtype, layout, params.head_dim_qk, params.head_dim_v, grouped)
    # TE's fused path turns the user's own slopes into a bias.
    bias_type = params.core_attention_bias_type if params.alibi_slopes_shape is None else "post_scale_bias"
    softmax_type = getattr(params, "softmax_type", "vanilla")
    return heads, Masking.of(params.attn_mask_type, params.window_size, bias_type, softmax_type)


def _why_left(params: Any, use_flash: bool) -> str | None:
    if not int(os.environ.get("NVTE_FUSED_ATTN", "1")):
        return "NVTE_FUSED_ATTN is 0"
    if params.fp8 and params.fp8_meta["recipe"].fp8_dpa:
        return "FP8 attention stays TE's"
    if use_flash and "attention" not in router.settings().named:
        return "TE runs this call on flash-attn"
    return None


def _why_no_rescue(params: Any, heads: Heads, masking: Masking) -> str | None:
    for field in dataclasses.fields(params):
        value = getattr(params, field.name)
        if field.name not in _KNOWN_FIELDS and not is_default(value, field.default):
            return f"{field.name} is set, which no back end honours"
    if params.qkv_type is not Tensor:
        return f"the query is a {params.qkv_type.__name__}, not a plain tensor"
    if os.environ.get("NVTE_FUSED_ATTN_USE_FAv2_BWD") == "1":  # noqa: SIM112
        return "NVTE_FUSED_ATTN_USE_FAv2_BWD sends the backward to flash-attn"
    if params.alibi_slopes_shape is not None and masking.padded:
        return "TE's fused path would not align ALiBi to each padded sequence"
    dropout = params.attention_dropout if params.is_training else 0.0
    return (
        options.why_unserved(heads, masking, dropout, getattr(params, "return_max_logit", False))
        or why_not_deterministic(params.deterministic and params.is_training)
        or (_why_not_context_parallel(params, heads, masking) if params.context_parallel else None)
    )


def _why_not_context_parallel(params: Any, heads: Heads, masking: Masking) -> str | None:
    """Name the limit of TE's communication scheme that the call breaks. No kernel can lift these."""
    scheme = getattr(params, "cp_comm_type", "p2p")
    causal = "causal" in masking.mask_type
    windowed = masking.window not in (FULL, FULL._replace(right=0))
    version = sys.modules[HOST].__version__
    limits = {
        "a bottom-right mask": "bottom_right" in masking.mask_type,
        "a causal mask over unequal lengths": causal and params.max_seqlen_q != params.max_seqlen_kv,
        "a bias": masking.bias_type != "no_bias",
        "a window": windowed and "p2p" in scheme,
        "a softmax_type other than vanilla": masking.softmax_type != "vanilla" and scheme != "a2a",
        "an odd number of heads": "a2a" in scheme and (params.num_heads % 2 or params.num_gqa_groups % 2),
        "thd in this version of TE": heads.format == "thd"
        and is_outside(version, _TAKES_THD.get(scheme, "")),
        "thd on this GPU": heads.format == "thd" and not options.has_packed_statistics(),
    }
    broken = next((what for what, is_broken in limits.items() if is_broken), None)
    return broken and f"TE's context parallelism with cp_comm_type={scheme!r} does not take {broken}"


def _outline(params: Any, heads: Heads, masking: Masking, geometry: Geometry) -> AttentionCall:
    """Outline a call on sequences of the longest length, in tensors that store only one token."""
    device = geometry.device

    def outline(length: int, count: int, channels: int) -> Tensor:
        return torch.empty(count, channels, dtype=heads.dtype, device=device).expand(*batch, length, -1, -1)

    queries, keys = max(params.max_seqlen_q, 1), max(params.max_seqlen_kv, 1)
    biased = masking.bias_type != "no_bias"
    batch = () if masking.padded and not biased else (max(params.batch_size, 1),)
    query = outline(queries, params.num_heads, heads.head_dim)
    key, value = (outline(keys, params.num_gqa_groups, size) for size in (heads.head_dim, heads.value_dim))
    bias = query.new_empty(keys).expand(*batch, params.num_heads, queries, keys) if biased else None
    return AttentionCall(query, key, value, 1.0, bias=bias)


def _likely_calls(params: Any, whole: AttentionCall, geometry: Geometry) -> list[AttentionCall]:
    span = aligned_span(range(whole.query.shape[-3]), range(whole.key.shape[-3]), geometry.top_left)
    packed, device = whole.query.ndim == 3, geometry.device
    schedules = [
        packed_schedule([span], window, device) if packed else dense_schedule(span, window)
        # Away from the diagonal, the steps of a ring have no mask.
        for window in dict.fromkeys([geometry.window, *[FULL] * bool(params.context_parallel)])
    ]
    return [launches.outline(whole, launch) for schedule in schedules for launch in schedule.launches]
