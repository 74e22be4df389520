"""Simulators, and the preprocessing of what they show."""

import gymnasium as gym

gym.register("worldmodels/Sokoban-v0", "worldmodels.envs.sokoban:Sokoban", max_episode_steps=60)
