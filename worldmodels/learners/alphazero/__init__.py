"""AlphaZero: search in the rules of a game."""
