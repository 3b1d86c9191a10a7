"""Finding, building and binding the kernel libraries: AITER, AOTriton, Triton and the Hub."""
