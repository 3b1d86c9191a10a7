"""Where each patch puts its files, and in which style."""

from __future__ import annotations

from typing import NamedTuple

AUTHOR = "The rocm_accel authors"
_APACHE = """
Licensed under the Apache License, Version 2.0 (the "License");
you may not use this file except in compliance with the License.
You may obtain a copy of the License at

    http://www.apache.org/licenses/LICENSE-2.0

Unless required by applicable law or agreed to in writing, software
distributed under the License is distributed on an "AS IS" BASIS,
WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
See the License for the specific language governing permissions and
limitations under the License."""


class Patch(NamedTuple):
    #: The folder here with its ``message.txt``, ``module.py``, ``block.py`` and ``host_test.py``.
    source: str
    #: The new package that ``module.py`` becomes.
    package: str
    #: The existing file to which ``block.py`` is appended.
    target: str
    test: str


class Series(NamedTuple):
    host: str
    licence: str
    line_length: int
    relative_imports: bool
    patches: tuple[Patch, ...]


_TE = "transformer_engine/pytorch/attention"
SERIES = (
    Series(
        host="transformer_engine",
        licence="\nSee LICENSE for license information.",
        line_length=100,
        relative_imports=False,
        patches=(
            Patch("te_rope", f"{_TE}/aiter_rope", f"{_TE}/rope.py", "tests/pytorch/test_fused_rope_aiter.py"),
            Patch(
                "te_attention",
                f"{_TE}/dot_product_attention/aotriton",
                f"{_TE}/dot_product_attention/backends.py",
                "tests/pytorch/attention/test_attention_aotriton.py",
            ),
        ),
    ),
    Series(
        host="apex",
        licence=_APACHE,
        line_length=100,
        relative_imports=False,
        patches=(
            Patch(
                "apex_rope",
                "apex/transformer/functional/aiter_rope",
                "apex/transformer/functional/fused_rope.py",
                "tests/L0/run_transformer/test_fused_rope_aiter.py",
            ),
        ),
    ),
    Series(
        host="transformers",
        licence=_APACHE,
        line_length=119,
        relative_imports=True,
        patches=tuple(
            Patch(
                f"transformers_{op}",
                f"src/transformers/integrations/aiter_{op}",
                "src/transformers/modeling_utils.py",
                f"tests/utils/test_aiter_{op}.py",
            )
            for op in ("attention", "rope")
        ),
    ),
)
