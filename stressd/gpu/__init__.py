"""The seam between workloads and a driver, real or simulated."""
