"""What each series needs of a tree."""

from __future__ import annotations

from typing import NamedTuple


class Refusal(Exception):
    """The tree cannot be changed as asked, and is as it was. The message says why."""


class Host(NamedTuple):
    #: The package's folder in a checkout.
    package: str
    #: The range is empty where version numbers say nothing: NVIDIA's Apex is always 0.1.
    versions: str
    #: The file of a checkout that states the version, and the pattern that finds it there.
    version_file: tuple[str, str]
    #: Each file must hold these texts, which its block relies on. A fork's version number does not tell.
    needs: dict[str, tuple[str, ...]]
    #: A file that holds one of these texts has the fork's own form of the patch, so ours is left out.
    clashes: tuple[str, ...] = ()


PATCHABLE = {
    "transformer_engine": Host(
        "transformer_engine",
        ">=2.3,<3",
        ("build_tools/VERSION.txt", r"(\S+)"),
        {"rope.py": ("class FusedRoPEFunc(",), "backends.py": ("class UnfusedDotProductAttention(",)},
        ("has_aiter_rope",),
    ),
    "apex": Host(
        "apex",
        "",
        ("version.txt", r"(\S+)"),
        {"fused_rope.py": tuple(f"class FusedRoPE{form}Func(" for form in ("", "Cached", "THD", "2D"))},
    ),
    "transformers": Host(
        "src/transformers",
        ">=5.17,<6",
        ("src/transformers/__init__.py", r"""(?m)^__version__ = ["'](.+)["']"""),
        {
            "modeling_utils.py": ("class AttentionInterface(",),
            "hub_kernels.py": ("def use_kernel_forward_from_hub(",),
        },
    ),
}
