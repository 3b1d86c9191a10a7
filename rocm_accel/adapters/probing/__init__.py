"""Finding out which formula a host's code computes, for any host.

``definitions`` decides whether code is known, ``probe`` runs it once and remembers, and ``observation``
compares it with a formula. ``norms``, ``gated_mlps``, ``gates`` and ``rotations`` propose an op's formulas.
"""
