"""The evidence that a run gathers, and the verdict that follows from it."""
