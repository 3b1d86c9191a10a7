"""One call of a model's head, whose product is put off until it is known whether anyone needs it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from rocm_accel.adapters.signature import is_default
from rocm_accel.adapters.stand_in import Recipe
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.loss.fingerprint import fingerprint_of, has_changed
from rocm_accel.adapters.transformers.loss.formula import Formula, apply_steps, aten
from rocm_accel.adapters.transformers.loss.label_preview import LabelPreview
from rocm_accel.adapters.transformers.loss.nodes import EitherWay, Readings, Shell, Watched
from rocm_accel.ops.loss import runner
from rocm_accel.ops.loss.call import REDUCTIONS, LossCall
from rocm_accel.ops.loss.reference import head_product
from rocm_accel.routing import counts, router
from rocm_accel.running.binding import run_on
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices
from rocm_accel.system.threads import on_fresh_thread

if TYPE_CHECKING:
    from rocm_accel.adapters.transformers.loss.deferred_logits import DeferredLogits

_T = TypeVar("_T")
#: These are the first four fields of a ``LossCall``.
Operands = tuple[Any, ...]
#: Every other option of ``F.cross_entropy`` that we leave at its default has the default None.
_DEFAULTS = {"label_smoothing": 0.0}


class HeadCall:
    """The head's output shares this with all the deferred tensors that are derived from it."""

    def __init__(
        self, model_name: str, labels: LabelPreview, head: nn.Module, given: Operands, operands: Operands
    ) -> None:
        """``operands`` are the ``given`` ones after autocast."""
        hidden, weight, bias, adapter = operands
        # As in torch's own product, a view keeps these values if the weight's ``.data`` is replaced, and a
        # later change to the bias does not reach the gradients.
        self.operands: Operands = hidden, aten.alias(weight), bias if bias is None else bias.clone(), adapter
        self._labels, self._device = labels, hidden.device
        #: Whether something else can change each operand.
        self._is_shared = [x is not None and x is cast for x, cast in zip(given, operands, strict=True)]
        self._is_shared[2] = False
        #: The host's backward pass would read the adapter's own weight, unless autocast made a copy of it.
        self._adapter = given[3] if self._is_shared[3] or not devices.is_autocasting(self._device) else None
        # FSDP frees even a frozen weight.
        self._may_borrow = not given[1].requires_grad and not hasattr(head, "_is_fsdp_managed_module")
        #: The fingerprint of a weight that is kept without a copy.
        self._borrowed: Tensor | None = None
        self.readings = Readings(model_name)
        self.is_grad_enabled = torch.is_grad_enabled()
        #: The call is open until the model's forward returns.
        self.is_open = True
        self.is_read = self.is_fused = False
        #: This says why the loss is not fused.
        self.obstacle: str | None = None
        #: A loss may still come from these tensors.
        self.derived: list[DeferredLogits] = []
        self._recipes: list[weakref.ref[Recipe]] = []

    @functools.cached_property
    def _fingerprint(self) -> Tensor:
        """The loss and a borrowed weight share it, since it reads the whole weight."""
        return fingerprint_of(self.operands[1])

    def product(self) -> Tensor:
        if self._borrowed is not None and has_changed(self.operands[1], self._borrowed):
            raise RuntimeError(
                f"rocm_accel: the frozen head of {self.readings.model_name} has changed since the forward "
                'pass, whose logits had not been computed yet. Read them first, or pass loss="host".'
            )
        return head_product(*self.operands)

    def defer(self, compute: Callable[[], Tensor]) -> Recipe:
        recipe = Recipe(compute, self._device)
        self._recipes.append(weakref.ref(recipe))
        return recipe

    def as_in_forward(self, function: Callable[[], _T]) -> _T:
        """Whatever modes and transforms surround a later reader, the forward pass had none."""
        if self.is_open:
            return function()
        stream = devices.current_stream(self._device)

        def on_stream() -> _T:
            if stream is not None:
                torch.cuda.set_stream(stream)
                # A thread gets its GPU context at its first request, and cuBLAS warns if it has none.
                stream.query()
            return function()

        return on_fresh_thread(on_stream)

    def compute_all(self) -> None:
        """Compute them together, since an edit of one tensor must not reach those derived before it."""
        self.derived = []
        for reference in self._recipes:
            if (recipe := reference()) is not None and recipe.result is None:
                recipe.materialize()
                # This frees the steps before it, unless someone holds them.
                del recipe.compute
        self._recipes, self.operands = [], ()

    def note_use(self, function: str) -> None:
        self.obstacle = (
            self.obstacle
            or f"its logits go through {function} before the loss, which the fused loss cannot do"
        )

    def copy_operands(self) -> None:
        pairs = zip(self.operands, self._is_shared, strict=True)
        self.operands = tuple(x.clone() if is_shared else x for x, is_shared in pairs)
        self._is_shared, self._adapter = [False] * len(self.operands), None

    def close(self) -> None:
        """From here on an optimiser may change the weight, so we keep a copy of it or the logits themselves.

        Whichever is smaller is made last, to take the place of the loss's chunk in memory.
        """
        self.is_open, self.derived = False, []
        if not any(reference() is not None for reference in self._recipes):
            return
        self.operands = tuple(None if x is None else x.detach() for x in self.operands)
        hidden, weight, *_ = self.operands
        may_borrow = self._may_borrow and self._is_shared[1]
        kept = sum(x.numel() for x in self.operands if x is not None) - may_borrow * weight.numel()
        if hidden.shape[:-1].numel() * len(weight) <= kept:
            self.compute_all()
            return
        if may_borrow:
            self._is_shared[1], self._borrowed = False, self._fingerprint
        self.copy_operands()

    def cross_entropy(
        self,
        logits: DeferredLogits,
        labels: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        **others: Any,
    ) -> Tensor | None:
        """Return ``F.cross_entropy`` of the logits, or None if it needs their values."""
        if not self.is_open or (formula := logits.formula) is None or reduction not in REDUCTIONS:
            return None
        if given := [name for name, value in others.items() if not is_default(value, _DEFAULTS.get(name))]:
            self.obstacle = f"its cross-entropy has {given[0]}, which the fused loss does not take"
            return None
        fits = logits.ndim == 2 and labels.shape == logits.shape[:1] and labels.device == logits.device
        if not fits or not len(labels) or labels.dtype != torch.long or why_intercepted((labels,)):
            self.obstacle = "its cross-entropy does not have one label for each row of logits"
            return None
        hidden, *parameters = self.operands
        options = ignore_index, reduction, *formula.scale_and_softcap()
        call = LossCall._make((apply_steps(formula.selections, hidden), *parameters, labels, *options))
        if (route := router.find(HOST, "loss", (call,))).backend is None:
            self.obstacle = "; ".join(counts.as_texts(route.reasons))
            return None
        is_dense = self._labels.are_dense_and_valid(ignore_index, len(call.weight))
        run = run_on if is_dense else runner.run
        loss, self.is_fused = run(route.count().backend, call), True
        if loss.requires_grad:
            loss = self._link_to_logits(loss, call, formula)
        return loss if devices.is_autocasting(logits.device) else loss.to(logits.dtype)

    def _link_to_logits(self, loss: Tensor, call: LossCall, formula: Formula) -> Tensor:
        """A graph cannot be changed later, so it gets the plain tensors now, and a reader fills them."""
        formulas, shells = [], []
        for logits in self.derived:
            if logits.formula is not None and logits.formula.leads_to(formula):
                formulas.append(logits.formula)
                # This is a second shell, since the reader of the first may edit it.
                shells.append(Shell.apply(logits.shell()))
        adapter = None if self._adapter is None else self._adapter.detach()
        watched = Watched(
            self._fingerprint if self._is_shared[1] else None,
            adapter,
            None if adapter is None else fingerprint_of(adapter),
        )
        return EitherWay.apply(loss, call, self.readings, watched, formulas, *shells)
