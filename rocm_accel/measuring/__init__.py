"""The workloads and the timing that the commands share."""
