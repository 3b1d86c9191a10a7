"""What the commands measure: comparisons with peers and whole models, and the calls that hosts make.

``rocm-accel bench`` runs the comparisons of every module in this folder: its ``CASES``, or what its
``cases()`` returns where they depend on the machine or the registry.
"""
