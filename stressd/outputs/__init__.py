"""Renderings of the evidence and the verdict."""
