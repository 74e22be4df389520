"""Imagined episodes: M as the environment."""
