"""The annotated default settings, and the profiles."""
