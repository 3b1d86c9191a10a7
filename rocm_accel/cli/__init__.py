"""Private. The ``rocm-accel`` command, with one module for each subcommand."""
