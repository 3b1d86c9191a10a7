"""Acts on the switches at interpreter start. ``rocm_accel_startup.pth`` imports this when one is set."""

import importlib.util
import sys

from rocm_accel import control, settings
from rocm_accel.reporting import gathering


def _act() -> None:
    gathering.start_if_asked(control.report)
    try:
        if settings.read_switch("ROCM_ACCEL"):
            control.enable()
        elif settings.read_switch(settings.TE_SWITCH):
            # The switch itself adds the RoPE of Transformer Engine and Megatron, and nothing else.
            control.enable(hosts=())
    except (ValueError, ImportError) as error:
        # Python would bury the message in a traceback about a .pth file, and carry on regardless.
        print(f"rocm_accel is not enabled: {error}", file=sys.stderr)


class _OnceThePathIsWhole:
    """Python looks for ``sitecustomize`` right after it has added the last folder of packages."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "sitecustomize":
            # A new list, because the import system is walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            _act()


# After pip install --user, say, wrapt may lie in a folder that comes after ours.
if importlib.util.find_spec("wrapt"):
    _act()
else:
    sys.meta_path.insert(0, _OnceThePathIsWhole())
