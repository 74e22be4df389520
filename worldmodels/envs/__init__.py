"""Simulators, and the preprocessing of what they show."""
