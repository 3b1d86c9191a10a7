"""Routing Llama 4's blocks of experts, which do not use the registry.

Such a block gives every token to every expert, scaled by a score that is zero unless the router chose that
expert. A gated expert without biases turns zeros into zeros, so we run only the chosen ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from rocm_accel.adapters.base import names_used_by, owner_of
from rocm_accel.adapters.class_router import ProbingRouter
from rocm_accel.adapters.patching import without_replacements
from rocm_accel.adapters.probing import gates
from rocm_accel.adapters.probing.definitions import Definition
from rocm_accel.adapters.probing.hooks import is_intercepted_beside
from rocm_accel.adapters.probing.observation import Observation, Unrecognized, Values, isolated
from rocm_accel.adapters.probing.probe import NotTheOp, Require
from rocm_accel.adapters.transformers import HOST, HOST_PACKAGES
from rocm_accel.adapters.transformers.known_model import is_hosts_hook
from rocm_accel.ops.experts import runner
from rocm_accel.ops.experts.activation import Activation
from rocm_accel.ops.experts.call import ExpertsCall
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE, autocast
from rocm_accel.routing import router
from rocm_accel.running.interception import why_intercepted
from rocm_accel.system import devices

_PARTS = ("router", "experts", "shared_expert")
_WIDTH, _TOKENS = 16, 6
_MALFORMED = "has weights that do not fit its input or its router, in shape, dtype or device"
_CAPTURED = NotTheOp("runs all its experts in a graph, since the torch back end would wait for the GPU")


class _BlockDefinition(Definition):
    """The shared expert may be anybody's, since it still runs. The router has to leave the zeros in place."""

    _is_intercepted = staticmethod(functools.partial(is_intercepted_beside, is_harmless=is_hosts_hook))

    def __init__(self, block: Any, forward: Callable[..., Any]) -> None:
        super().__init__(HOST_PACKAGES, forward, block, _PARTS)
        self._add_module(block.router)
        self._add_module(block.experts)


class DenseBlockRouter(ProbingRouter[Activation]):
    op = "experts"
    usual_name = "Llama4TextMoe"

    @classmethod
    def is_candidate(cls, module_class: type[nn.Module]) -> bool:
        names = names_used_by(getattr(module_class, "forward", None))
        return owner_of(module_class) == HOST and {*_PARTS, "repeat"} <= {*names}

    def run(self, module: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
        experts = module.experts
        if isinstance(activation := self.probe.behaviour(module, x, (id(module.router), id(experts))), str):
            self.decline(module, activation)
            return None
        weights = experts.gate_up_proj, experts.down_proj
        if reason := why_intercepted((x, *weights)):
            self.decline(module, f"cannot be routed: {reason}")
            return None
        x = x.reshape(-1, module.hidden_dim)
        scores, logits = module.router(x)
        if (routed := self._run_chosen(module, x, scores, weights, activation)) is None:
            # The router has run, and its output may have been recorded, so it must not run again.
            routed = _run_all(experts, x, scores)
        return module.shared_expert(x).add_(routed), logits

    def _run_chosen(
        self, module: Any, x: Tensor, scores: Tensor, weights: tuple[Tensor, Tensor], activation: Activation
    ) -> Tensor | None:
        """The score scales an expert's input, so each choice becomes a row of its own, with a weight of 1."""
        chosen, index = scores.topk(module.router.top_k)
        rows, up, down = autocast((chosen[..., None] * x[:, None]).flatten(0, 1), *weights)
        fits = up.ndim == down.ndim == 3 and len(up) == scores.shape[1]
        if not (fits and rows.dtype == up.dtype in UP_TO_DOUBLE):
            self.decline(module, _MALFORMED)
            return None
        choices = index.view(-1, 1), rows.new_ones(len(rows), 1)
        call = ExpertsCall(rows, *choices, up.mT, down.mT, None, None, activation)
        if devices.is_capturing(x.device) and _would_wait(call):
            self.decline(module, _CAPTURED)
            return None
        if isinstance(out := runner.run(HOST, call), str):
            self.decline(module, _MALFORMED)
        return out.unflatten(0, index.shape).sum(1) if isinstance(out, Tensor) else None

    def recognise(self, module: Any, x: Tensor, usage: Any, require: Require) -> Activation:
        require(_BlockDefinition(module, self.original))
        function, top_k = getattr(module.experts, "act_fn", None), getattr(module.router, "top_k", None)
        if not isinstance(function, nn.Module) or not isinstance(top_k, int):
            raise Unrecognized("has experts of a kind that we do not know, such as quantised ones")

        def gate(rows: Tensor) -> Tensor:
            return function.forward(rows[..., :_WIDTH]) * rows[..., _WIDTH:]

        if not (activation := gates.recognise(gate, True, autocast(x.new_empty(0))[0], 2 * _WIDTH)):
            raise Unrecognized(f"has an activation, {type(function).__name__}, that our kernels lack")
        _expect_formula(self.original, module, x, activation)
        return activation


def _would_wait(call: ExpertsCall) -> bool:
    return not call.why_malformed() and router.find(HOST, "experts", (call,)).name == "torch"


def _run_all(experts: Callable[[Tensor], Tensor], x: Tensor, scores: Tensor) -> Tensor:
    rows = scores.T.contiguous()[..., None] * x
    return experts(rows.flatten(0, 1)).view(rows.shape).sum(0)


def _expect_formula(forward: Callable[..., Any], block: Any, like: Tensor, activation: Activation) -> None:
    """Runs the code of the block, its router and its experts on small weights of our own."""
    values, count = Values(like.device), block.router.top_k + 2
    shapes = (count, _WIDTH), (count, _WIDTH, 2 * _WIDTH), (count, _WIDTH, _WIDTH), (_TOKENS, _WIDTH)
    scoring, up, down, x = (values.normal(*shape).div(2).to(like.dtype) for shape in shapes)

    def part(module: Any, **members: Any) -> Callable[[Tensor], Any]:
        return functools.partial(isolated, without_replacements(type(module).forward), module, members)

    def shared(x: Tensor) -> Tensor:
        return x.sin()

    def products(rows: Tensor) -> Tensor:
        return activation.apply(rows.view(count, -1, _WIDTH) @ up) @ down

    def formula(x: Tensor) -> tuple[Tensor, Tensor]:
        scores, logits = choose(x)
        return shared(x).add_(_run_all(products, x, scores)), logits

    choose = part(block.router, weight=scoring, bias=None)
    function = block.experts.act_fn.forward
    experts = part(block.experts, gate_up_proj=up, down_proj=down, hidden_size=_WIDTH, act_fn=function)
    members = {"router": choose, "experts": experts, "shared_expert": shared, "hidden_dim": _WIDTH}
    observation = Observation(functools.partial(isolated, forward, block, members), x)
    if not observation.is_matched_by(formula) or choose(x)[0].count_nonzero(-1).max() > block.router.top_k:
        raise Unrecognized("does not combine its experts as we know it")
