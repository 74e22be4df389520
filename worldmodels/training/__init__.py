"""The loops that train V and M, and evolve C. None knows of a run folder."""
