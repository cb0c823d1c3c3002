"""Starts, watches and stops the workers. It never calls the driver."""
