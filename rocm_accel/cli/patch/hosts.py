"""What each series needs of a tree."""

from __future__ import annotations

from typing import NamedTuple


class Refusal(Exception):
    """The tree cannot be changed as asked. The message says why."""


class Host(NamedTuple):
    #: The package's folder in a checkout.
    package: str
    #: Empty where the numbers say nothing: NVIDIA's Apex is always 0.1.
    versions: str
    #: The file of a checkout that states the version, and the pattern that finds it there.
    version_file: tuple[str, str]
    #: By file name, what the appended blocks rely on. Forks keep upstream's version numbers.
    needs: dict[str, tuple[str, ...]]
    #: What shows, in the file that a patch appends to, that a fork has made that change in its own way.
    clashes: tuple[str, ...] = ()

    def describe_versions(self) -> str:
        return self.versions or "any with fused RoPE"


HOSTS = {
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
