"""Learn a model of an environment from pixels and evolve a controller inside it.

The names in `__init__.pyi` are the public interface. Everything else may change.
"""

import os

import lazy_loader

from worldmodels.envs.registry import register_environments

__version__ = "0.2.0"

# Imported on first use, so that `wm --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("replay")  # a package, with an `__all__` of its own

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
register_environments()
