"""Real episodes: what acts in them, and how they are played."""
