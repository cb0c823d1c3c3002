"""The process that drives one GPU."""
