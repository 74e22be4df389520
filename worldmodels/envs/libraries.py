"""Which installed libraries an environment is made of."""

import sys
from functools import cache
from importlib import metadata
from types import ModuleType

import gymnasium as gym

_distributions = cache(metadata.packages_distributions)


def simulator_versions(env: gym.Env) -> dict[str, str]:
    """Of the packages that define its classes, and of those that their modules import, which is
    where an engine such as Box2D or MuJoCo is found."""
    inner = env.unwrapped
    names = {base.__module__ for base in type(inner).__mro__}
    for name in names & sys.modules.keys():
        members = vars(sys.modules[name]).values()
        names |= {member.__name__ for member in members if isinstance(member, ModuleType)}
    # An engine that is imported late shows in the objects that the environment holds.
    names |= {type(value).__module__ for value in vars(inner).values()}
    packages = {name.partition(".")[0] for name in names}
    found = {name for package in packages for name in _distributions().get(package, ())}
    return {name: metadata.version(name) for name in sorted(found)}
