"""What MuZero and AlphaZero share: the search, the network that guides it, and their play."""
