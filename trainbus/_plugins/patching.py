"""Replaces methods and attributes of another engine while a run lasts."""

import contextlib
import functools
from collections.abc import Callable, Iterator

_ABSENT = object()


@contextlib.contextmanager
def patched(target: object, **members: object) -> Iterator[None]:
    """Inside, the object or module has these members in place of its own."""
    own = vars(target)
    before = {name: own.get(name, _ABSENT) for name in members}
    own.update(members)
    try:
        yield
    finally:
        for name, member in before.items():
            if member is _ABSENT:
                own.pop(name, None)
            else:
                own[name] = member


def overrides(target: object, base: type, *names: str) -> bool:
    """Whether any of these methods of `target` is not the one that `base` has."""
    methods = ((getattr(target, name), getattr(base, name)) for name in names)
    return any(getattr(own, "__func__", own) is not theirs for own, theirs in methods)


def wrapped(
    target: object, **wrappers: Callable[..., object]
) -> contextlib.AbstractContextManager[None]:
    """Inside, each of these methods calls its wrapper, with the method as the first argument."""
    members = {
        name: functools.partial(each, getattr(target, name)) for name, each in wrappers.items()
    }
    return patched(target, **members)
