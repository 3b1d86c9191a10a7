"""The one way for an op to stay whole under ``torch.compile``: a ``torch.library`` op for each pass."""

from __future__ import annotations

import contextlib
import itertools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rocm_accel.registry import DIRECT
from rocm_accel.routing import router
from rocm_accel.routing.backend import Wanted
from rocm_accel.routing.counts import Counter
from rocm_accel.running.binding import binding_of, tensor_count
from rocm_accel.running.interception import are_functorch_transforms_active
from rocm_accel.running.plain_gradients import on_tensors, plain_gradients
from rocm_accel.system import torch_internals
from rocm_accel.version import __version__

_LIBRARY = torch.library.Library("rocm_accel", "FRAGMENT")
_SCHEMA_TYPES: dict[Any, str] = {Tensor: "Tensor", bool: "bool", int: "SymInt", float: "float", str: "str"}
_SCHEMA_TYPES |= {hint | None: f"{name}?" for hint, name in _SCHEMA_TYPES.items()}
#: This stands in the place of a route's number where the op chooses its route each time that it runs.
UNCHOSEN = -1
_keys, _exclude = torch_internals.find("DispatchKey"), torch_internals.find("ExcludeDispatchKeyGuard")
_routes: list[tuple[Counter, Any]] = []


def number_of(route: router.Route) -> int:
    """An op takes no Python object, so a graph names a route by this number."""
    if (entry := (route.counter, route.backend)) not in _routes:
        _routes.append(entry)
    return _routes.index(entry)


def route_numbered(number: int) -> tuple[Counter, Any]:
    """Gives the route's counter, and its back end or None."""
    return _routes[number]


def define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any], waits: bool) -> Any:
    """Gives an op without gradients. One that ``waits`` reads values on the CPU, which no replay would do."""
    tags = (torch.Tag.cudagraph_unsafe,) if waits and hasattr(torch.Tag, "cudagraph_unsafe") else ()
    _LIBRARY.define(name + schema, tags=tags)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rocm_accel::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.rocm_accel, name)


class CustomOp:
    """Registers ``rocm_accel::<name>`` for a type of call with one result. Traced code calls ``run``.

    The op's arguments are the call's fields, up to the first of a type that torch cannot pass.
    As it is, this class serves an op whose back ends keep only their inputs for the backward pass.
    """

    #: Whether the op reads values on the CPU, and whether its backward reads the forward's result.
    waits = reads_result = False

    def __init__(self, name: str, op: str, call_type: Any, reference: Callable[[Any], Tensor]) -> None:
        self.op, self.reference, self._call_type = op, reference, call_type
        hints = typing.get_type_hints(call_type)
        passed = itertools.takewhile(lambda field: hints[field] in _SCHEMA_TYPES, hints)
        fields = [f"{_SCHEMA_TYPES[hints[field]]} {field}" for field in passed]
        self._fields, self._count = len(fields), tensor_count(call_type)
        # The compiler caches graphs on disk by their ops and arguments, so the release is among those.
        arguments = f"str release, int route, bool[] wanted, {', '.join(fields)}) -> Tensor[]"
        self._forward_op = define(name, f"({arguments}", self._forward, self._fake_forward, self.waits)
        schema = f"(Tensor grad, Tensor[] results, {arguments}"
        self._backward_op = define(
            f"{name}_backward", schema, self._backward, self._fake_backward, self.waits
        )
        torch.library.register_autograd(
            f"rocm_accel::{name}", self._differentiate, setup_context=self._save, lib=_LIBRARY
        )

    def run(self, call: Any, route: int = UNCHOSEN) -> Tensor:
        if are_functorch_transforms_active():
            return self.reference(call)
        is_recorded = torch.is_grad_enabled()
        wanted = [is_recorded and x is not None and x.requires_grad for x in call[: self._count]]
        return self._forward_op(__version__, route, wanted, *call[: self._fields])[0]

    def empty_results(self, call: Any, wanted: Wanted) -> list[Tensor]:
        """Gives tensors like the result and what is kept with it. The call's tensors may hold no values."""
        result = self.reference(call)
        return [result.new_empty(result.shape)]

    def backend(self, call: Any, route: int, is_forward: bool) -> Any:
        if route != UNCHOSEN:
            return _routes[route][1]
        return (router.choose if is_forward else router.find)(DIRECT, self.op, (call,)).backend

    def forward(self, call: Any, route: int, wanted: Wanted) -> Sequence[Tensor]:
        if (backend := self.backend(call, route, True)) is None:
            return [self.reference(call)]
        tensors = call[: self._count]
        return binding_of(backend, call).passes(tensors, wanted).forward(*tensors)

    def backward(self, call: Any, route: int, wanted: Wanted, grad: Tensor, results: list[Tensor]) -> Any:
        """Gives a gradient, or None, for each of the call's tensors."""
        if (backend := self.backend(call, route, False)) is None:
            return self.plain_backward(call, wanted, grad)
        binding, tensors = binding_of(backend, call), call[: self._count]
        return binding.passes(tensors, wanted).backward(binding, (grad,), tensors, tuple(results[1:]))

    def plain_backward(self, call: Any, wanted: Wanted, grad: Tensor) -> list[Any]:
        formula = on_tensors(self.reference, call, self._count)
        return plain_gradients(formula, call[: self._count], (grad,), wanted)

    def traced_backward(self, call: Any, route: int, wanted: Wanted, grad: Tensor, results: Any) -> Any:
        """Gives the wanted gradients. The compiler traces this."""
        return self._backward_op(grad, results, __version__, route, wanted, *call[: self._fields])

    def _forward(self, _: str, route: int, wanted: list[bool], *fields: Any) -> list[Tensor]:
        return list(map(_dense, self.forward(self._call_type(*fields), route, tuple(wanted))))

    def _fake_forward(self, _: str, route: int, wanted: list[bool], *fields: Any) -> list[Tensor]:
        return self.empty_results(self._call_type(*fields), tuple(wanted))

    def _backward(self, grad: Tensor, results: Any, *arguments: Any) -> list[Tensor]:
        _, route, wanted, *fields = arguments
        call = self._call_type(*fields)
        with _autograd_available():
            found = self.backward(call, route, tuple(wanted), grad, results)
        pairs = itertools.compress(zip(found, fields, strict=False), wanted)
        return [_dense(gradient.to(x.dtype)).view(x.shape) for gradient, x in pairs]

    def _fake_backward(self, grad: Tensor, results: Any, *arguments: Any) -> list[Tensor]:
        _, _, wanted, *fields = arguments
        return [x.new_empty(x.shape) for x in itertools.compress(fields, wanted)]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        _, ctx.route, _, *fields = inputs
        tensors, ctx.options = fields[: self._count], fields[self._count :]
        ctx.wanted = tuple(x is not None and x.requires_grad for x in tensors)
        result = output[0] if self.reads_result else output[0].new_empty(0)
        ctx.save_for_backward(*tensors, result, *output[1:])
        ctx.mark_non_differentiable(*output[1:])

    def _differentiate(self, ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.wanted
        call, results = self._call_type(*saved[: self._count], *ctx.options), list(saved[self._count :])
        if torch.is_grad_enabled():
            gradients = self.plain_backward(call, wanted, grads[0])
        else:
            found = iter(self.traced_backward(call, ctx.route, wanted, grads[0], results))
            gradients = [next(found) if learns else None for learns in wanted]
        return None, None, None, *gradients, *[None] * len(ctx.options)


def _dense(tensor: Tensor) -> Tensor:
    """The compiler has been told that each result is contiguous, and at the start of its memory."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.storage_offset() else tensor


@contextlib.contextmanager
def _autograd_available() -> Iterator[None]:
    """Inside an op, autograd is switched off at the dispatcher. Only plain PyTorch needs it for gradients."""
    with contextlib.ExitStack() as stack, torch.no_grad():
        if _keys and _exclude:
            stack.enter_context(_exclude(_keys.AutogradFunctionality, False))
            stack.enter_context(_exclude(_keys.ADInplaceOrView, False))
        yield
