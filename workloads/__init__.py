"""The built-in workloads, one to a file."""
