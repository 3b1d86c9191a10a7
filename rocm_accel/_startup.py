"""Acts on the switches at interpreter start. ``rocm_accel_startup.pth`` imports this when one is set."""

import sys

from . import _control, _settings

try:
    if _settings.read_switch("ROCM_ACCEL"):
        _control.enable()
    elif _settings.read_switch(_settings.TE_SWITCH):
        # The switch itself adds Transformer Engine's RoPE, and nothing else.
        _control.enable(hosts=())
except ValueError as error:
    # Python would bury the message in a traceback about a .pth file, and carry on regardless.
    print(f"rocm_accel is not enabled: {error}", file=sys.stderr)
