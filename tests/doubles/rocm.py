"""ROCm's attention ops, played on the CPU with their known differences and defects.

Where the real op would silently go wrong, so does this one, or it raises ``Fault``. A missing guard
in the back end therefore fails a test.

Paths are in ROCm/aotriton at 0.13b, unless another release is named. Bare names are torch's, under
``aten/src/ATen/native/transformers``: ``cuda/attention.cu``, ``cuda/attention_backward.cu`` and
``hip/flash_attn/flash_api.hip`` at 2.6.0, and ``hip/flash_attn/aot/mha_all_aot.hip`` at c134d3f4, which has
the glue for AOTriton 0.10.
"""

import math
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import torch

from tests.doubles import kernel_math
from tests.doubles.kernel_math import require

HALVES = (torch.float16, torch.bfloat16)


class Build(NamedTuple):
    torch: tuple
    aotriton: tuple
    architecture: str = "gfx942"


RELEASES = {
    "2.6": Build((2, 6), (0, 8, 2)),
    "2.7": Build((2, 7), (0, 9, 2)),
    "2.8": Build((2, 8), (0, 10, 0)),
    "2.9": Build((2, 9), (0, 11, 0)),
    "2.11": Build((2, 11), (0, 11, 2)),
    "2.12-amd": Build((2, 12), (0, 13, 0)),
    "2.13": Build((2, 13), (0, 12, 0)),
    "main": Build((2, 15), (0, 15, 0)),
}


class Rocm:
    def __init__(self, build):
        self.build = build
        self.launches = []
        self.library = "AOTriton"
        self.selector_accepts = True
        #: As when a kernel image fails to load: the error code is dropped and nothing is written.
        self.writes_nothing = False
        #: The tuning table's length from which it picks a backward kernel that is wrong.
        self.wrong_backward_from = math.inf

    def install(self, monkeypatch, folder, library, _device, _aotriton_install):
        """The last two are the library's modules of those names, or a patch's copies of them."""
        images = {"gfx1100": "gfx11xx", "gfx1151": "gfx115x", "gfx1201": "gfx120x"}
        pack = images.get(self.build.architecture, self.build.architecture)
        self.images = folder / "lib/aotriton.images" / f"amd-{pack}"
        self.images.mkdir(parents=True)
        (folder / "lib/libaotriton_v2.so.{}.{}.{}".format(*self.build.aotriton)).touch()
        monkeypatch.setattr(_aotriton_install, "_TORCH", folder)
        monkeypatch.setattr(_aotriton_install, "_MAPS", folder / "maps")
        monkeypatch.setattr(torch.version, "hip", "7.0")
        monkeypatch.setattr(_device, "platform", lambda device: "rocm")
        monkeypatch.setattr(_device, "architecture", lambda device: self.build.architecture)
        monkeypatch.setattr(_device, "torch_release", lambda: self.build.torch)
        cuda = torch.backends.cuda
        monkeypatch.setattr(
            cuda, "preferred_rocm_fa_library", lambda: SimpleNamespace(name=self.library), False
        )
        for selector in ("can_use_flash_attention", "can_use_efficient_attention"):
            monkeypatch.setattr(cuda, selector, lambda params: self.selector_accepts)
        for name in ("flash", "efficient"):
            for direction in ("forward", "backward"):
                library.impl(f"_{name}_attention_{direction}", getattr(self, f"{name}_{direction}"), "CPU")

    def flash_forward(self, q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
        state = kernel_math.new_random_state(dropout)
        parts = self._flash_parts(q, k, v, cu_q, cu_k, causal, window)
        # mha_all_aot.hip:470 makes the counter in q's dtype, and line 479 reads it as int64. The glue for
        # 0.11 began the same. The border is that of torch's pull request 170969, which first tests this.
        has_counter = cu_q is not None and self.build.aotriton >= (0, 9) and causal and max_q > 1
        if has_counter and self.build.torch < (2, 11):
            raise RuntimeError("expected scalar type Long but found Half")
        results = [self._forward(*cut(q, k, v), seen, None, scale, dropout, state) for cut, seen in parts]
        outs, lses = zip(*results, strict=True)
        if cu_q is None:
            return outs[0], lses[0], *state, torch.empty(0)
        # modules/flash/kernel/fwd_kernel.py:346, against tritonsrc/fwd_kernel.py:273 at 0.11.2b
        if self.build.aotriton >= (0, 12):
            lse = torch.cat(lses, -1)[0]
        else:
            lse = torch.cat(
                [torch.nn.functional.pad(x, (0, max_q - x.shape[-1]), value=math.nan) for x in lses]
            )
        return torch.cat(outs, 1)[0], lse, *state, torch.empty(0)

    def flash_backward(
        self, grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, *state, scale, **window
    ):
        # v3src/flash/attn_bwd.cc:126 at 0.11b and 0.11.1b
        if window and self.build.aotriton < (0, 11, 2):
            window["window_size_right"] = window.get("window_size_left")
        parts = self._flash_parts(q, k, v, cu_q, cu_k, causal, window)
        # flash_api.hip:464-466. The glue for 0.11 has dropped the check.
        if causal and cu_q is None and q.shape[1] != k.shape[1] and self.build.torch < (2, 9):
            raise RuntimeError("seqlen_q must equal seqlen_k for causal kernels")
        # flash_api.hip:526 and 645
        if cu_q is None:
            lses = [lse]
        elif self.build.aotriton >= (0, 12):
            require(lse.shape == (q.shape[1], q.shape[0]), "read past the log-sum-exp")
            lses = [lse[None, :, a:b] for a, b in pairwise(cu_q.tolist())]
        else:
            require(lse.shape == (len(cu_q) - 1, q.shape[1], max_q), "read past the log-sum-exp")
            lses = [lse[None, n, :, : b - a] for n, (a, b) in enumerate(pairwise(cu_q.tolist()))]
        # flash_api.hip:526 views it, and modules/flash/kernel/fwd_kernel.py:346-348 takes no stride.
        require(lse.is_contiguous(), "the log-sum-exp's strides are never read")
        self._check_determinism(q, k, plain=cu_q is None and not dropout and not window)
        results = [
            self._backward(
                *cut(q, k, v), cut(grad, k, v)[0], cut(out, k, v)[0], part, seen, None, scale, dropout, state
            )
            for (cut, seen), part in zip(parts, lses, strict=True)
        ]
        gradients = [torch.cat(pieces, 1) for pieces in list(zip(*results, strict=True))[:3]]
        return tuple(gradients if cu_q is None else (x[0] for x in gradients))

    def efficient_forward(
        self, q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, mask, lse=False, *, scale, **ignored
    ):
        state = kernel_math.new_random_state(dropout)
        seen = self._efficient_mask(q, k, v, bias, cu_q, mask)
        return *self._forward(q, k, v, seen, bias, scale, dropout, state), *state, q.shape[1], k.shape[1]

    def efficient_backward(
        self,
        grad,
        q,
        k,
        v,
        bias,
        out,
        cu_q,
        cu_k,
        max_q,
        max_k,
        lse,
        dropout,
        seed,
        offset,
        mask,
        bias_grad,
        *,
        scale,
    ):
        seen = self._efficient_mask(q, k, v, bias, cu_q, mask)
        # attention.cu:1141-1146 and attention_backward.cu:439
        require(lse.shape[-1] == q.shape[1] and lse.is_contiguous(), "the log-sum-exp is never padded")
        # attention_backward.cu:313 makes only the gradient contiguous, where lines 82-83 do both for the
        # flash op, and modules/flash/kernel/bwd_kernel_fuse.py:561 reads it with the output's strides.
        require(out.is_contiguous(), "the output's gradient is read with the output's strides")
        # attention_backward.cu:382-384
        require(bias is not None or not bias_grad, "read the sizes of an absent bias")
        self._check_determinism(q, k, plain=bias is None and not dropout)
        *gradients, grad_bias = self._backward(
            q, k, v, grad, out, lse, seen, bias, scale, dropout, (seed, offset)
        )
        return *gradients, grad_bias if bias_grad else None

    def _flash_parts(self, q, k, v, cu_q, cu_k, causal, window):
        """For each sequence, how to cut it out and which keys its queries see."""
        self._check_tensors("flash", q, k, v)
        # flash_api.hip:140-143 and 168-170
        if q.dtype not in HALVES or q.shape[-1] != v.shape[-1]:
            raise RuntimeError("flash takes half precision and equal head sizes")
        left, right = window.pop("window_size_left", None), window.pop("window_size_right", None)
        # flash_api.hip:264-267; the dense forward never reads the slopes of line 122.
        require(not window, f"{window} is ignored or raises")
        window.update({name: n for name, n in (("left", left), ("right", right)) if n is not None})
        if cu_q is None:
            return [(lambda *xs: xs, self._flash_mask(q.shape[1], k.shape[1], causal, left, right))]
        # flash_api.hip:278-279 and 288-289
        require(cu_q.dtype == cu_k.dtype == torch.int32, "bounds are read as int32")
        require(cu_q.is_contiguous() and cu_k.is_contiguous(), "bounds must be contiguous")
        # A precaution: the source shows this fault only for padding that is given as a bias, below.
        require(self.build.aotriton >= (0, 8, 2), "wrong with padding")
        return [
            (
                lambda q, k, v, a=a, b=b, c=c, d=d: (q[None, a:b], k[None, c:d], v[None, c:d]),
                self._flash_mask(b - a, d - c, causal, left, right),
            )
            for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
        ]

    def _flash_mask(self, queries, keys, causal, left, right):
        torch_release = self.build.torch
        # flash_api.hip:224-239 passes no window, and mha_all_aot.hip:106-110 passes any number as it is.
        if torch_release < (2, 8):
            left = right = None
        # torch's pull request 174105
        if torch_release >= (2, 11):
            left, right = (None if n is None or n < 0 else n for n in (left, right))
        windowed = left is not None or right is not None
        # mha_all_aot.hip:247-250 and 278 make the counter only for is_causal.
        require(torch_release != (2, 8) or causal or not windowed, "launched with a null counter")
        distance = torch.arange(keys) - torch.arange(queries)[:, None]
        # modules/flash/kernel/masked_load_store.py:43
        window_distance = distance - (keys - queries) * (self.build.aotriton >= (0, 15))
        seen = torch.ones(queries, keys, dtype=torch.bool)
        if left is not None:
            seen &= window_distance >= -left
        if right is not None:
            seen &= window_distance <= right
        elif causal:
            # mha_all_aot.hip:102-105 is top-left.
            seen &= distance <= (keys - queries) * (torch_release >= (2, 9))
        # modules/flash/kernel/fwd_kernel.py:355 clears a flag that only line 226, before the loop, sets.
        require(bool(seen.any(-1).all()), "a fully masked row corrupts other rows")
        return seen

    def _efficient_mask(self, q, k, v, bias, cu_q, mask_type):
        self._check_tensors("efficient", q, k, v)
        # attention.cu:1057-1060 and 1143-1146
        require(cu_q is None, "the packed log-sum-exp is sized for one sequence")
        # attention.cu:1042-1043. v3src/flash/attn_fwd.cc:73 at 0.11.2b takes one size, the queries'.
        if q.shape[2] != k.shape[2] or (q.shape[-1] != v.shape[-1] and self.build.aotriton < (0, 12)):
            raise RuntimeError("efficient takes equal head counts and sizes")
        # attention.cu:1152-1158
        if mask_type == 2 and self.build.torch < (2, 9):
            raise RuntimeError("unsupported mask type")
        if bias is not None:
            # modules/flash/aot/_common.py:31
            require(not mask_type, "no kernel has both a causal mask and a bias")
            # tritonsrc/fwd_kernel.py:180 at 0.8b gives every row the first row's bias.
            require(self.build.aotriton >= (0, 8, 2), "wrong with a custom mask")
            # attention.cu:1202 passes it unchecked, and modules/flash/aot/attn_fwd.py:64 assumes these.
            require(bias.dtype == q.dtype and bias.stride(-1) == 1, "the bias is read as it lies")
            require(bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1]), "read past the bias")
        seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
        return seen.tril((k.shape[1] - q.shape[1]) * (mask_type == 2)) if mask_type else seen

    def _check_tensors(self, op, q, k, v):
        self.launches.append(op)
        version, gfx11 = self.build.aotriton, self.build.architecture.startswith("gfx11")
        # flash_api.hip:162, and modules/flash/aot/_common.py:17 and 33
        limit = 256 if version < (0, 9) or (version >= (0, 11) and gfx11) else 512
        require(self.library == "AOTriton" and self.selector_accepts, "not AOTriton's call")
        require(self.images.exists(), "launched a null kernel")
        # flash_api.hip:148-150 and 160-162, and attention.cu:1067-1069
        require(q.shape[-1] % 8 == 0 and q.shape[-1] <= limit, "no kernel for this head size")
        require(all(x.stride(-1) == 1 and x.numel() for x in (q, k, v)), "bad strides or no tokens")
        # ROCm/pytorch issue 3230
        if op == "flash" and q.ndim == 4 and self.build.architecture == "gfx942":
            require(k.stride() == v.stride(), "the values are read with the keys' strides")

    def _check_determinism(self, q, k, plain):
        # v3src/flash/aiter_bwd.cc:31-60 and 175, and attn_bwd.cc:140-148
        assembly = self.build.aotriton >= (0, 11) and self.build.architecture in ("gfx942", "gfx950")
        assembly &= plain and q.dtype in HALVES and q.shape[-2] == k.shape[-2] and q.shape[-1] <= 192
        switch_works = (
            self.build.aotriton >= (0, 12) and not torch.is_deterministic_algorithms_warn_only_enabled()
        )
        require(
            not (assembly and torch.are_deterministic_algorithms_enabled()) or switch_works, "atomic adds"
        )

    def _lse_unit(self):
        # tritonsrc/fwd_kernel.py:534 at 0.10b, against modules/flash/kernel/fwd_kernel.py:612
        return math.log(2) if self.build.aotriton < (0, 11) else 1.0

    def _forward(self, q, k, v, seen, bias, scale, dropout, state):
        out, lse = kernel_math.forward(q, k, v, seen, scale, bias, dropout, state)
        # flash_api.hip:212 and attention.cu:1175 declare an `err` that nothing reads.
        return out * (not self.writes_nothing), lse / self._lse_unit()

    def _backward(self, q, k, v, grad, out, lse, seen, bias, scale, dropout, state):
        # modules/flash/aot/__init__.py:81-85 picks a kernel by the next length in the table.
        is_wrong = 2 ** math.ceil(math.log2(k.shape[1])) >= self.wrong_backward_from
        return kernel_math.backward(
            q, k, v, grad * (1 + is_wrong), out, lse * self._lse_unit(), seen, scale, bias, dropout, state
        )
