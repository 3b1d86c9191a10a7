"""Recording the RoPE, mask and attention calls of a transformers model that has no weights."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from rocm_accel.adapters.patching import Patches
from rocm_accel.adapters.probing.reflection import function_of
from rocm_accel.adapters.probing.rotations import Parameters
from rocm_accel.adapters.transformers.rope import complex_tables
from rocm_accel.measuring import session
from rocm_accel.reporting.reasons import Reason
from rocm_accel.routing import counts
from rocm_accel.routing.samples import ModelShape
from rocm_accel.system.errors import summary
from rocm_accel.system.torch_internals import TorchDispatchMode

#: A trace records the calls of these ops.
TRACED_OPS = ("rope", "attention")
#: No model has this many heads or channels, so the axes can be told by their sizes.
TRACED_BATCH, TRACED_LENGTH = 11, 23
#: Patterns of layer types are shorter than this.
_MOST_LAYERS = 12
_aten = torch.ops.aten


class Recorded(NamedTuple):
    #: This looks the function up anew, and so finds our replacement while we are enabled.
    find: Callable[[], Callable[..., Any]]
    name: str
    arguments: dict[str, Any]
    #: An attention call refers to the call that made its mask.
    mask: Recorded | None = None
    #: Where one call made a mask for each type of layer, this is the layer's type.
    entry: str | None = None

    def signature(self) -> str:
        """The calls of two layers that differ only in their weights have the same signature."""

        def outline(value: object) -> object:
            return value.shape if isinstance(value, Tensor) else value if type(value) in (int, bool) else None

        mask = self.mask and (self.mask.name, self.mask.entry)
        return repr((self.name, mask, [(name, outline(value)) for name, value in self.arguments.items()]))


class Trace(NamedTuple):
    model: Any
    #: The checkpoint was saved in this dtype.
    dtype: torch.dtype | None
    rope: list[Recorded]
    attention: list[Recorded]
    #: This says why the forward pass ended early, if it did.
    failure: str | None
    #: These are the reasons, with their remedies, that a report would give for a slow recurrence.
    slow: list[Reason]

    def shape(self) -> ModelShape:
        """A size that the model does not show is the default's."""
        config, default = self.model.config.get_text_config(), ModelShape()

        def size(fallback: int, *names: str) -> int:
            return next((n for name in names if type(n := getattr(config, name, None)) is int), fallback)

        shape = default._replace(
            hidden=size(default.hidden, "hidden_size"),
            intermediate=size(default.intermediate, "intermediate_size"),
            vocabulary=size(default.vocabulary, "vocab_size"),
            experts=size(0, "num_experts", "num_local_experts", "n_routed_experts"),
            active_experts=size(default.active_experts, "num_experts_per_tok"),
            expert_intermediate=size(default.intermediate, "moe_intermediate_size", "intermediate_size"),
        )
        if not self.attention:
            return shape
        query, key = (self.attention[0].arguments[name] for name in ("query", "key"))
        return shape._replace(heads=query.shape[1], key_heads=key.shape[1], head_dim=query.shape[3])


class _Enough(Exception):
    pass


class _WithoutValues(TorchDispatchMode):  # type: ignore[misc]
    """Answers a model's questions about values with zero, which also sends no token to any expert."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        if op is _aten.nonzero.default and args[0].is_meta:
            return args[0].new_empty((0, args[0].ndim), dtype=torch.long)
        return op(*args, **(kwargs or {}))


def describe(model: str) -> dict[str, Any]:
    """Says what tracing the model showed, in the words of ``doctor --model``."""
    from rocm_accel.measuring.workloads.layer_kinds import unserved_in

    trace, notes = of(model), []
    if trace.failure:
        notes.append(
            f"without weights its forward pass ended early, so calls may be missing: {trace.failure}"
        )
    members = (value for modeling in _modeling_files(trace.model) for value in vars(modeling).values())
    if any(map(complex_tables.is_candidate, members)):
        notes.append("its RoPE in complex numbers is routed in a real run, and is not tried here")
    elif not trace.rope and not trace.failure:
        notes.append("no RoPE is routed: it calls no function of its module that takes cos and sin")
    if not trace.attention and not trace.failure:
        notes.append("no attention is routed: it does not use transformers' attention registry")
    attention = str(trace.model.config._attn_implementation)
    return {
        "type": trace.model.config.model_type,
        "attention": attention,
        "notes": notes,
        "slow": [{"reason": reason.text, "remedy": reason.remedy} for reason in trace.slow],
        "unserved": unserved_in(trace.model),
    }


@functools.cache
def of(name: str | None) -> Trace:
    import transformers

    if name is None:
        default = ModelShape()
        sizes = {"num_attention_heads": default.heads, "num_key_value_heads": default.key_heads}
        config = transformers.LlamaConfig(head_dim=default.head_dim, num_hidden_layers=1, **sizes)
    else:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    dtype = getattr(config, "dtype", None)
    # The model is built while enabled, as in a user's script.
    with torch.device("meta"), session.enabled():
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, trust_remote_code=False)
    recorded: tuple[list[Recorded], list[Recorded]] = [], []
    tokens, failure = torch.zeros(TRACED_BATCH, TRACED_LENGTH, dtype=torch.long, device="meta"), None
    slow: list[Reason] = []
    try:
        with (
            _recording(model.train(), *recorded),
            _noting_recurrences(model, slow),
            torch.no_grad(),
            _WithoutValues(),
        ):
            model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    except _Enough:
        pass
    except Exception as error:
        failure = summary(error)
    rope, attention = ([*{call.signature(): call for call in calls}.values()] for calls in recorded)
    return Trace(model, dtype, rope, attention, failure, slow)


def _modeling_files(model: torch.nn.Module) -> set[ModuleType]:
    return {sys.modules[name] for part in model.modules() if ".modeling_" in (name := type(part).__module__)}


@contextlib.contextmanager
def _noting_recurrences(model: torch.nn.Module, slow: list[Reason]) -> Iterator[None]:
    from rocm_accel.adapters.transformers import recurrences

    patches = Patches()
    for modeling in _modeling_files(model):
        recurrences.patch_model(modeling, patches)
    try:
        with counts.paused() as missed:
            yield
    finally:
        patches.restore()
        slow += counts.reasons_of([counter for counter, _ in missed])


def _spy(find: Callable[[], Any], name: str, keep: Callable[[Recorded, Any], None]) -> Callable[..., Any]:
    original = find()
    names = inspect.signature(function_of(original) or original).parameters

    def spy(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        keep(Recorded(find, name, dict(zip(names, args, strict=False), **kwargs)), result)
        return result

    return spy


@contextlib.contextmanager
def _recording(model: torch.nn.Module, rope: list[Recorded], attention: list[Recorded]) -> Iterator[None]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as registry

    masks: list[tuple[object, Recorded]] = []

    def on_mask(call: Recorded, result: object) -> None:
        by_type = result if isinstance(result, dict) else {None: result}
        masks.extend((mask, call._replace(entry=entry)) for entry, mask in by_type.items())

    def on_attention(call: Recorded, result: object) -> None:
        mask = call.arguments.get("attention_mask")
        makers = (maker for made, maker in masks if made is mask and mask is not None)
        attention.append(call._replace(mask=next(makers, None)))
        if len(attention) >= _MOST_LAYERS:
            raise _Enough

    def keeper(name: str, function: Callable[..., Any]) -> Callable[[Recorded, Any], None] | None:
        if name == "eager_attention_forward":
            return on_attention
        if re.match("create_.*mask", name):
            return on_mask
        is_rope = not name.startswith("_") and Parameters.of(function)
        return (lambda call, _: rope.append(call)) if is_rope else None

    sdpa = _spy(lambda: registry["sdpa"], "sdpa", on_attention)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(registry._global_mapping, sdpa=sdpa))
        # Rotary tables switch autocast off for their device, and the meta device has none.
        stack.enter_context(mock.patch.object(torch, "autocast", return_value=contextlib.nullcontext()))
        for module in _modeling_files(model):
            for name in list(vars(module)):
                find = functools.partial(getattr, module, name)
                if (function := function_of(find())) and (keep := keeper(name, function)):
                    stack.enter_context(mock.patch.object(module, name, _spy(find, name, keep)))
        yield
