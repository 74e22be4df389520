"""The learners on the replay buffer. The world-model code depends on none of this."""
