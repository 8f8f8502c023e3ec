"""Release 0.1 pickled a `Result` under this module's name, so the name stays."""

from engine.run.result import Result

__all__ = ["Result"]
