"""Finding out, on a small batch, whether a model gives the same results without its padding."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rocm_accel.adapters.base import owner_of
from rocm_accel.adapters.patching import Method
from rocm_accel.adapters.probing.probe import Require
from rocm_accel.adapters.signature import Arguments
from rocm_accel.adapters.transformers import HOST
from rocm_accel.adapters.transformers.conv import mixers
from rocm_accel.adapters.transformers.conv.wrappers import has_convolution
from rocm_accel.adapters.transformers.known_model import ModelDefinition
from rocm_accel.adapters.transformers.unpad import packed_pass
from rocm_accel.adapters.transformers.unpad.packed_batch import PackedBatch, PaddingStays
from rocm_accel.adapters.transformers.unpad.packed_pass import LABELS, BackboneRunner, pad_output
from rocm_accel.adapters.transformers.unpad.token_flow import TokenFlow, running_layer
from rocm_accel.adapters.transformers.unpad.twin import Twin
from rocm_accel.routing import counts, router
from rocm_accel.system import devices
from rocm_accel.system.errors import summary
from rocm_accel.system.torch_internals import MODULE_BUFFERS, MODULE_PARAMETERS

#: The rows are padded on the left, on both sides and on the right. They pack into 43, an unusual width.
_LENGTH, _ROWS = 21, ((9, 21), (3, 14), (0, 18))
_RIGHT_PADDED_ROWS = ((0, 13), (0, 12), (0, 17))
_CLEAN_ROW = 1
#: One token's error may be this many tolerances, since rounding sends the odd token to another expert.
_OUTLIER = 8
_BIAS = 0.25


class Verdict(NamedTuple):
    #: These arguments of ``PaddingStays`` are empty if the padding can go.
    against: tuple[str, ...] = ()
    #: This is true if the position before a left-padded row gets the host's values. In a causal model that
    #: position sees no key, and attention kernels differ in what they then return.
    matches_before_rows: bool = False
    #: This is true if the backbone returns tensors from inner layers, such as hidden states.
    returns_inner: bool = False
    #: This is true if the model has convolutions or recurrences that have to be told where the rows begin.
    is_hybrid: bool = False
    #: This is a reason if the host lets padding on the left change the tokens after it.
    against_left_padding: str = ""


@dataclass(frozen=True)
class Usage:
    """This holds all that a verdict depends on beside the model's code, and nothing of any one batch."""

    forward: Method
    is_grad_enabled: bool
    key: Hashable
    #: These are the call's arguments, with each tensor replaced by an empty one.
    options: Arguments = field(compare=False)

    @classmethod
    def of(cls, modules: Sequence[Any], forward: Method, arguments: Arguments) -> Usage:
        """The first of ``modules`` is the model."""
        options = {name: _without_values(name, value) for name, value in arguments.items()}
        given = {(k, (x.dtype, x.shape) if isinstance(x, Tensor) else repr(x)) for k, x in options.items()}
        config = [item for item in vars(modules[0].config).items() if isinstance(item[1], (bool, str))]
        tables = [vars(module)[name] for module in modules for name in (MODULE_PARAMETERS, MODULE_BUFFERS)]
        weights = [(type(x), x.dtype, x.shape) for table in tables for x in table.values() if x is not None]
        layers = tuple([(id(module), module.training) for module in modules])
        key: Any = frozenset(given), tuple(config), tuple(weights), layers, router.settings_token
        return cls(forward, torch.is_grad_enabled(), key, options)


def _without_values(name: str, value: Any) -> Any:
    if value is not None and name in ("logits_to_keep", "num_items_in_batch"):
        return int(name == "num_items_in_batch")
    if isinstance(value, Tensor):
        return torch.empty(0, 0, *value.shape[2:], dtype=value.dtype, device="meta")
    return value


def pools_last_token(forward: Method) -> bool:
    """The classifier that most decoders share reads the last token in each row that is not the pad token."""
    function = inspect.unwrap(forward)
    return (owner_of(function), function.__qualname__) == (HOST, "GenericForSequenceClassification.forward")


def run_trial(model: nn.Module, tokens: Tensor, usage: Usage, require: Require) -> Verdict:
    require(ModelDefinition(model, usage.forward))
    try:
        with (
            warnings.catch_warnings(),
            counts.paused(),
            torch.random.fork_rng([] if tokens.is_cpu else [tokens.device]),
            torch.set_grad_enabled(usage.is_grad_enabled),
        ):
            warnings.simplefilter("ignore")
            twin = Twin(model, tokens.device)
            trial = _Trial(twin, usage, tokens.device, _ROWS)
            if reason := trial.why_left_padding_counts():
                trial = _Trial(twin, usage, tokens.device, _RIGHT_PADDED_ROWS)
            return trial.verdict()._replace(against_left_padding=reason)
    except PaddingStays as reason:
        return Verdict(reason.args)
    except Exception as error:
        return Verdict((f"a trial pass raised {summary(error)}",))


class _Trial:
    def __init__(
        self, twin: Twin, usage: Usage, device: torch.device, rows: Sequence[tuple[int, int]]
    ) -> None:
        self._twin, self._model, self._device = twin, twin.model, device
        self._forward = functools.partial(usage.forward, twin.model)
        self._pools_last_token = pools_last_token(usage.forward)
        self._training = [module for module in twin.model.modules() if module.training]
        self._generator = torch.Generator().manual_seed(0)
        columns = np.arange(_LENGTH)
        real = np.stack([(start <= columns) & (columns < stop) for start, stop in rows])
        is_told = not router.settings().leaves_alone("conv")
        self._hybrid_layers = [*filter(has_convolution, twin.model.modules())] if is_told else []
        self._batch = PackedBatch(real, None, self._device, True, is_hybrid=bool(self._hybrid_layers))
        self._real = torch.from_numpy(real).to(self._device)
        self._computed = torch.from_numpy(self._batch.computed).to(self._device)
        self._arguments = {name: self._small(name, value) for name, value in usage.options.items()}
        self._arguments["attention_mask"] = self._real.long()
        self._obstacle: str | None = None

    def why_left_padding_counts(self) -> str:
        """A row that follows padding starts from a blank state only if the padding feeds exact zeros."""
        if not self._hybrid_layers:
            return ""
        # A bias that is zero today may not be after the next step.
        for module in (module for layer in self._hybrid_layers for module in layer.modules()):
            if isinstance(bias := getattr(module, "bias", None), nn.Parameter):
                module.bias = nn.Parameter(torch.full_like(bias, _BIAS), bias.requires_grad)
        is_before, fed = self._real.cumsum(1) == 0, []

        def observe(x: Tensor) -> None:
            if x.shape[:2] != is_before.shape or x[is_before].any():
                fed.append(running_layer())

        with mixers.observed(observe):
            self._backbone_output(lambda forward, arguments: forward(**arguments), evaluate=True)
        return f"{fed[0]} carries padding on the left into the tokens after it" if fed else ""

    def verdict(self) -> Verdict:
        # Dropout is off wherever two passes are compared.
        stock = self._backbone_output(lambda forward, arguments: forward(**arguments), evaluate=True)
        packed = self._backbone_output(functools.partial(self._run_packed, None), evaluate=True)
        self._check_rows_are_apart()
        if self._obstacle:
            raise PaddingStays(self._obstacle)
        errors = self._errors(stock, pad_output(self._batch, packed, self._batch.pad))
        rows = [row[real] for row, real in zip(errors, self._real, strict=True)]
        if not all(row.median() <= 1 and row.max() <= _OUTLIER for row in rows):
            raise PaddingStays("a trial batch gave other results without its padding")
        self._check_head(packed)
        matches_before_rows = bool((errors[self._computed & ~self._real] <= 1).all())
        return Verdict((), matches_before_rows, len(list(_tensors(packed))) > 1, bool(self._hybrid_layers))

    def _small(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = torch.empty_like(value, device=self._device)
        shape = self._real.shape
        if name == "input_ids":
            vocabulary = self._model.config.get_text_config().vocab_size  # type: ignore[union-attr,operator]
            ids = torch.randint(vocabulary // 4, vocabulary // 2 + 1, shape, generator=self._generator)
            padding: Any = getattr(self._model.config, "pad_token_id", None)
            return ids.to(value).masked_fill(~self._computed, padding if padding in range(vocabulary) else 0)
        if name == "inputs_embeds":
            return torch.randn(*shape, value.shape[-1], generator=self._generator).to(value)
        if name == "position_ids":
            return torch.arange(_LENGTH).expand(shape).to(value)
        return torch.where(self._real, 0, -100 if name in LABELS else 0).to(value)

    def _run(self, run_backbone: BackboneRunner, evaluate: bool) -> Any:
        for module in self._training:
            module.training = not evaluate
        with self._twin:
            output = packed_pass.run_model(self._model, self._forward, self._arguments, run_backbone)
        self._twin.check_buffers()
        return output

    def _backbone_output(self, run_backbone: BackboneRunner, evaluate: bool) -> Any:
        outputs = []

        def run_and_keep(forward: Method, arguments: Arguments) -> Any:
            output = run_backbone(forward, arguments)
            outputs.append(packed_pass.map_output(Tensor.detach, output))
            is_packed = next(_tensors(output)).shape[:2] != self._real.shape
            return pad_output(self._batch, output, self._batch.pad) if is_packed else output

        self._run(run_and_keep, evaluate)
        if len(outputs) != 1:
            raise PaddingStays("it does not call its base model exactly once")
        return outputs[0]

    def _run_packed(self, is_poisoned: Tensor | None, forward: Method, arguments: Arguments) -> Any:
        flow = self._flow = TokenFlow(self._model, self._batch.length, is_poisoned)

        def watched(**packed: Any) -> Any:
            if packed.get("inputs_embeds") is not None:
                packed["inputs_embeds"] = flow.poison(packed["inputs_embeds"])
            with flow:
                return forward(**packed)

        output = packed_pass.run_packed(self._batch, self._arguments, watched, arguments)
        if not self._batch.masks:
            raise PaddingStays(
                "its attention is not routed, or makes its own masks",
                'attn_implementation="rocm_accel" routes it wherever that is possible',
            )
        if any(mask.built is not None for mask in self._batch.masks):
            raise PaddingStays("it needs a dense attention mask, which would span the whole batch")
        self._obstacle = self._obstacle or flow.obstacle
        return output

    def _check_rows_are_apart(self) -> None:
        """NaN shows every path between rows, however small its weights are today, and needs no tolerance."""
        is_poisoned = self._batch.documents != _CLEAN_ROW
        output = self._backbone_output(functools.partial(self._run_packed, is_poisoned), evaluate=False)
        is_finite = next(_tensors(output)).reshape(self._batch.length, -1).isfinite().all(1)
        if not torch.equal(is_finite, ~is_poisoned):
            raise PaddingStays(f"{self._flow.leaking_layer()} mixes tokens outside attention")

    def _errors(self, stock: Any, ours: Any) -> Tensor:
        """Return the first output's error for each position, as a multiple of what rounding explains."""
        if [x.shape for x in _tensors(stock)] != [x.shape for x in _tensors(ours)]:
            raise PaddingStays("its base model returns something that is not one value for each token")
        expected, actual = next(_tensors(stock)), next(_tensors(ours))
        dtypes = [expected.dtype]
        if devices.is_autocasting(self._device):
            dtypes.append(torch.get_autocast_dtype(self._device.type))
        if self._device.type != "cpu":
            # Products may run in TF32, which is only as precise as float16.
            dtypes.append(torch.float16)
        tolerance = max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes)) ** 0.5
        expected, actual = (x.float().reshape(*self._real.shape, -1) for x in (expected, actual))
        return (expected - actual).norm(dim=-1) / expected.norm(dim=-1) / tolerance

    def _check_head(self, packed: Any) -> None:
        """The results must not move when the backbone's padding holds noise."""

        def pad_with_noise(x: Tensor) -> Tensor:
            padded = self._batch.pad(x)
            padded[~self._computed] = 30 * torch.randn(x.shape[2:], generator=self._generator).to(x)
            return padded

        def results(pad: Any) -> list[Tensor]:
            output = self._run(lambda *_: pad_output(self._batch, packed, pad), evaluate=False)
            return [self._without_padding(x.detach()) for x in _tensors(output)]

        for plain, noisy in zip(results(self._batch.pad), results(pad_with_noise), strict=True):
            if not torch.allclose(plain, noisy, rtol=1e-6, atol=0):
                raise PaddingStays("its head or its loss reads padded positions")

    def _without_padding(self, output: Tensor) -> Tensor:
        if output.shape[:2] == self._real.shape:
            return output[self._computed].float()
        if output.shape[:1] == (self._real.numel(),):
            return output[self._computed.flatten()].float()
        if output.ndim and not self._pools_last_token:
            # Which position another classifier reads can depend on the tokens, so no trial can vouch for it.
            raise PaddingStays("its head pools each row, and may read a padded position")
        return output.float()


def _tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, (Mapping, tuple, list)):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(item)
