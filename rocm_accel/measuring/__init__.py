"""The workloads and the timing that doctor, warmup, verify, tune and bench share."""
