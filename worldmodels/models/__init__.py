"""V, M and C. Torch only, no I/O.

`vision`, `memory` and `controller` hold the three interfaces, and `kinds` the tables of what
implements them.

Shapes: `B` batch, `T` steps, `Z` latent, `H` hidden, `F` features, `K` mixtures, `A` action,
`P` population, `N` parameters.
"""
