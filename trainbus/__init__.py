"""Every public name of `engine` and `sinks` under one import. The code lives in those two."""

import sinks  # First, since it says so if a user's own `engine.py` hides the package.

# isort: split
import engine
from engine import *  # noqa: F403
from sinks import *  # noqa: F403
from sinks.support import packages as _packages

__version__ = _packages.installed_version() or "unknown"

__all__ = []
__all__ += engine.__all__
__all__ += sinks.__all__
