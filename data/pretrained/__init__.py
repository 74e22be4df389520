"""Trained agents, each a small run folder."""
