"""Reading and writing: recordings, latents, weights and metrics."""
