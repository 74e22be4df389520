"""V, M and C. Torch only, no I/O.

Shapes: `B` batch, `T` steps, `Z` latent, `H` hidden, `K` mixtures, `A` action, `P` population.
"""
