"""Runs every cloud of a job on this machine, and joins what they write."""
