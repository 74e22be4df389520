"""A run folder: its files, its config, its best agent."""
