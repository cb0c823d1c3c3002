"""Runs stressd against faults that it knows nothing of, and times how soon it catches them."""
