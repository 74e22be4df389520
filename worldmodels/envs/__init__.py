"""Simulators, and the preprocessing of what they show."""

import os

import gymnasium as gym

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
gym.register("worldmodels/Sokoban-v0", "worldmodels.envs.sokoban:Sokoban", max_episode_steps=60)
