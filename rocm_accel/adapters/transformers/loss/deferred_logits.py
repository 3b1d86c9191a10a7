"""Logits that are computed only for whoever reads them.

Scales, soft caps, casts and selections of tokens give further deferred logits. They pass through autograd as
on any tensor, and are recorded below it. ``cross_entropy`` of the result is then the fused loss.
Only the model's own code and frameworks ever hold one: see ``outputs``.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_accel.adapters.forwards import FSDP
from rocm_accel.adapters.probing.reflection import module_of
from rocm_accel.adapters.stand_in import StandIn
from rocm_accel.adapters.transformers.loss.formula import Formula, as_selection, aten
from rocm_accel.adapters.transformers.loss.head_call import HeadCall
from rocm_accel.adapters.transformers.loss.nodes import Linear, Shell, Tanh
from rocm_accel.system.torch_internals import DisableTorchFunction, base_of, tree_map_only

#: accelerate and FSDP cast a model's outputs.
_CASTS = frozenset((Tensor.float, Tensor.to))
_STEPS = _CASTS | {
    *(Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul, Tensor.div, Tensor.__truediv__, torch.div),
    *(Tensor.tanh, torch.tanh, Tensor.clone, Tensor.contiguous, Tensor.detach),
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.__getitem__),
}


class DeferredLogits(StandIn):
    head: HeadCall
    #: This is None once the gradient no longer leads back to the head alone.
    formula: Formula | None
    _shell: Tensor | None = None
    _real: Tensor | None = None

    @classmethod
    def of(cls, head: HeadCall) -> Tensor:
        hidden, weight, *_ = head.operands

        def make_result() -> Tensor:
            shape = *hidden.shape[:-1], weight.shape[0]
            logits = cls.from_recipe(head.defer(head.product), shape, hidden.dtype, hidden.device)
            logits.head, logits.formula = head, Formula()
            head.derived.append(logits)
            return logits

        return Linear.apply(make_result, *head.operands)

    @property
    def is_materialized(self) -> bool:
        return self.head.is_read

    def shell(self) -> Tensor:
        """Return the plain tensor that a reader will get. Its gradient flows through this one's node."""
        if self._shell is None:
            self._shell = Shell.apply(self)
        return self._shell

    def materialize(self) -> Tensor:
        if self._real is None:
            self._real = self.head.as_in_forward(self._make_real)
        return self._real

    def _make_real(self) -> Tensor:
        with DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
            values, base = self._compute(), base_of(self)
            if not self.requires_grad:
                return values
            if self._shell is None and isinstance(base, DeferredLogits):
                return base.materialize().as_strided(values.shape, values.stride(), values.storage_offset())
            if self.formula is not None:
                self.head.readings.formulas.append(self.formula)
            self.shell().data = values
            return self.shell()

    def _compute(self) -> Tensor:
        self.head.compute_all()
        self.head.is_read = True
        return self.recipe.materialize()

    def _values(self) -> Tensor:
        return self.head.as_in_forward(self._compute)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, found = kwargs or {}, list[DeferredLogits]()
        tree_map_only(cls, found.append, (args, kwargs))
        with DisableTorchFunction():
            result = cls._without_reading(func, args, kwargs)
        if result is NotImplemented:
            result = super().__torch_function__(func, types, args, kwargs)
        for logits in found:
            if logits.is_materialized:
                logits.head.note_use(getattr(func, "__name__", "a function"))
        return result

    @classmethod
    def _without_reading(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args or not isinstance(first := args[0], cls) or first.is_materialized:
            return NotImplemented
        if func is F.cross_entropy:
            loss = first.head.cross_entropy(first, args[1], **kwargs)
            return NotImplemented if loss is None else loss
        if func in (Tensor.tanh, torch.tanh) and first.requires_grad and torch.is_grad_enabled():
            return first._tanh()
        # These hook every output of a model, but only to learn that the backward pass has begun.
        is_signal = func is Tensor.register_hook and module_of(args[-1]).startswith((FSDP, "deepspeed."))
        if is_signal or func == Tensor.grad_fn.__get__ or first._is_recorded(func):  # type: ignore[union-attr]
            return func(*args, **kwargs)
        return NotImplemented

    def _tanh(self) -> Any:
        after = self.formula and self.formula.after_pointwise(aten.tanh.default, self, (), {})
        if after is None or not self.head.is_open:
            return NotImplemented
        result: Any = Tanh.apply(self, after, *self.head.operands)
        result.formula = after
        return result

    def _is_recorded(self, func: Any) -> bool:
        if self.head.is_open:
            return func in _STEPS
        # DDP clones a model's outputs inside an autograd function, if it looks for unused parameters.
        # ZeRO-3 detaches them there.
        is_passed_on = func is Tensor.detach or (func is Tensor.clone and self.requires_grad)
        return func in _CASTS or (is_passed_on and not torch.is_grad_enabled())

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunction():
            is_deferred = args and isinstance(args[0], cls) and not args[0].is_materialized
            if is_deferred and (result := args[0]._record(op, args[1:], kwargs)) is not NotImplemented:
                return result
            args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return op(*args, **kwargs)

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # In inference mode, ops such as ``to`` and ``reshape`` arrive here whole.
        if torch.is_inference_mode_enabled():
            result = op.decompose(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        before = self.formula or Formula()
        layout: Tensor
        if op is aten.detach.default:
            after, layout = None, self
        elif selection := as_selection(op, self, args):
            after, layout = before.after_selection(selection), self._layout_after(op, args)
        elif after := before.after_pointwise(op, self, args, kwargs):
            layout = torch.empty(self.shape, dtype=kwargs.get("dtype") or self.dtype, device="meta")
        else:
            return NotImplemented
        # Holding this tensor itself would make a cycle where autograd saves the result.
        source = self.recipe
        recipe = self.head.defer(lambda: op(source.materialize(), *args, **kwargs))
        strides, offset = layout.stride(), int(layout.storage_offset())
        result = self.from_recipe(recipe, layout.shape, layout.dtype, self.device, strides, offset)
        is_connected = self.formula is not None and torch.is_grad_enabled() == self.head.is_grad_enabled
        result.head, result.formula = self.head, after if is_connected else None
        if self.head.is_open:
            self.head.derived.append(result)
        return result

    def _layout_after(self, op: Any, args: tuple[Any, ...]) -> Tensor:
        """Return a tensor without values, laid out as the result of a selection."""
        empty = torch.empty(0, dtype=self.dtype, device="meta")
        if op is aten.index.Tensor:
            tokens = torch.empty(*self.shape[:-1], 1, dtype=torch.bool, device=self.device)
            return empty.new_empty(*op(tokens, *args).shape[:-1], self.shape[-1])
        return op(empty.as_strided(self.shape, self.stride(), self.storage_offset()), *args)
