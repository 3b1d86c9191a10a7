"""``python -m rocm_accel``: the same as ``rocm-accel``."""

import sys

from rocm_accel.cli.main import main

sys.exit(main())
