"""MuZero: search in a learned model."""
