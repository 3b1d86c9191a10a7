"""What the attention back ends share: everything around the kernels of one launch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rocm_accel.ops.attention import launches, selective
from rocm_accel.ops.attention.call import AttentionCall, AttentionGradients, AttentionKind, AttentionResult
from rocm_accel.ops.attention.launches import Attend, ScheduledCall, Statistics, cut, outline
from rocm_accel.ops.attention.plain_gradients import kept_by_dropout, plain_outputs
from rocm_accel.ops.attention.tokens import assemble, take
from rocm_accel.reporting.reasons import Code, Reason, no_gain
from rocm_accel.routing.backend import Backend, Backward, Forward, Wanted
from rocm_accel.running.edit_watch import Watch, is_edited, watch

ALREADY_FUSED = no_gain("the host already runs this call on a fused kernel")
_NEEDS_CUTTING = Reason(Code.CHOSEN, "it would wait for the lengths, or take the call in several launches")


class _Held(NamedTuple):
    #: A hook may edit the output in place. The backward then computes it again.
    edits: Watch
    #: The number of tensors that each launch has for its statistics.
    sizes: list[int]
    #: These are not saved where a recomputation may skip the kernels, and so would have none to save.
    statistics: list[Tensor]

    def by_launch(self, saved: Sequence[Tensor]) -> Statistics:
        tensors = iter(self.statistics or saved)
        return [(next(tensors), tuple([next(tensors) for _ in range(size - 1)])) for size in self.sizes]


class AttentionBackend(Backend[AttentionKind, AttentionCall]):
    """A subclass runs one launch. The uncut tensors are saved, so padding costs no memory between passes."""

    #: Short and long calls run different kernels, which may have to be built separately.
    picks_kernels_by_length = False
    #: Further trials have these numbers of keys, where the kernels of training serve only long calls.
    long_trial_lengths: tuple[int, ...] = ()
    #: Whether it runs any mask as one launch, and whether its forward adds the sinks itself.
    takes_uncut = takes_sinks = False

    @abstractmethod
    def forward(self, call: AttentionCall) -> AttentionResult: ...

    @abstractmethod
    def backward(
        self, call: AttentionCall, result: AttentionResult, grad_out: Tensor, bias_grad: bool
    ) -> AttentionGradients:
        """It must take any ``out`` and ``lse`` that agree with each other, since sinks rescale both."""

    def launcher(self, call: AttentionCall) -> Attend:
        """Gives a ``forward`` for launches with this one's shapes."""
        return self.forward

    def why_last(self, kind: AttentionKind) -> Reason | None:
        return _NEEDS_CUTTING if kind.uncut else None

    def has_usual_switches(self) -> bool:
        """Whether the library's own settings are as usual. Otherwise even a repeated call is routed."""
        return True

    def bind_forward(self, call: ScheduledCall, wanted: Wanted) -> Forward:
        whole, schedule, dropout, is_recorded = call.whole(), call.schedule, call.dropout, any(wanted)
        launchers = [self.launcher(outline(whole, launch)) for launch in schedule.launches]
        attend = launches.bind_forward(launchers, schedule, whole, self.takes_sinks)

        def forward(*tensors: Any) -> tuple[Any, ...]:
            # A recomputation that skipped a kernel with dropout would give later dropouts other numbers.
            may_be_skipped = not dropout and selective.is_active()
            out, results = (
                selective.as_sdpa(attend, tensors, schedule) if may_be_skipped else attend(*tensors)
            )
            if not is_recorded:
                return (out,)
            statistics = [x for result in results for x in (result.lse, *result.state)]
            held, saved = (statistics, []) if may_be_skipped else ([], statistics)
            # With dropout the output cannot be computed again, so the caller gets a copy.
            returned = out.clone() if dropout else out.detach()
            sizes = [1 + len(result.state) for result in results]
            return returned, out.data, *saved, _Held(watch(returned), sizes, held)

        return forward

    def bind_backward(self, call: ScheduledCall, grads: Sequence[Any], wanted: Wanted) -> Backward:
        options, schedule, dropout = call[6:], call.schedule, call.dropout

        def backward(grad: Tensor, *given: Any) -> Any:
            tensors, (out, *saved, held) = given[:6], given[6:]
            whole = ScheduledCall._make(tensors + options).whole()
            if not dropout and is_edited(*held.edits):
                launchers = [self.forward] * len(schedule.launches)
                out, _ = launches.bind_forward(launchers, schedule, whole, self.takes_sinks)(*tensors)
            statistics, sinks = held.by_launch(saved), tensors[4] if wanted[4] else None
            return *launches.backward(self, schedule, whole, out, statistics, grad, wanted[3], sinks), None

        return backward

    def formula(self, call: ScheduledCall, kept: Sequence[Any]) -> Callable[[ScheduledCall], Tensor]:
        (out, *saved, held), parts = kept, call.schedule.launches
        undropped = [
            kept_by_dropout(self, cut(call.whole(), launch), AttentionResult(take(out, launch.queries), *its))
            for launch, its in zip(parts, held.by_launch(saved), strict=True)
            if call.dropout
        ]

        def formula(call: ScheduledCall) -> Tensor:
            outputs = plain_outputs([cut(call.whole(), launch) for launch in parts], call.sinks, undropped)
            tokens = [launch.queries for launch in parts]
            return assemble(list(zip(tokens, outputs, strict=True)), out, out.shape[-1], overlap=True)

        return formula
