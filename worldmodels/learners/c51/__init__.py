"""C51: distributional Q-learning, exploring by noisy layers."""
