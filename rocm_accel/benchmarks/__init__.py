"""Comparisons with peers, which only ``rocm-accel bench`` imports.

It calls ``cases(setup)`` in every module of this folder that has it, for the ``Cases`` of this machine.
"""
