"""The learners on the replay buffer. `config/methods.py` lists them."""
