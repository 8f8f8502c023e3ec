"""All that a program or a shell script may use, in the rows of `released_jobs.signatures`."""

import argparse
import dataclasses
import inspect
import runpy
from unittest import mock

import torch

import engine
import sinks
import trainbus
from tests.compat.released_jobs import signatures


def public_names():
    return signatures() | members() | commands()


def members():
    """Each class's fields, properties, constants and bases, and the names of `trainbus`."""
    found = [f"trainbus.{name}" for name in trainbus.__all__]
    for package in (engine, sinks):
        for name in package.__all__:
            public, prefix = getattr(package, name), f"{package.__name__}.{name}"
            if getattr(trainbus, name, None) is public:
                found.append(f"{prefix} is trainbus.{name}")
            if inspect.isclass(public):
                found += [f"{prefix}.{each}" for each in _attributes(public)]
                found += [f"{prefix} is a {each.__name__}" for each in _bases(public)]
    model = torch.nn.Linear(1, 1)
    step = engine.Backprop(model, torch.optim.SGD(model.parameters()), model)
    for each in (step, engine.Engine(step), engine.Draws(list)):
        found += [f"engine.{type(each).__name__}.{name}" for name in _attributes(each)]
    return {name: [] for name in found}


def _attributes(owner):
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return sorted(
        name
        for name in {*(each.name for each in fields), *dir(owner)}.difference(dir(BaseException))
        if name[0] != "_" and not inspect.isroutine(getattr(owner, name, None))
    )


def _bases(cls):
    return [
        base
        for base in cls.__mro__[1:-1]
        if base.__module__ == "builtins" or base.__name__ in trainbus.__all__
    ]


class _Built(Exception):
    """Carries the command's parser out, before it has parsed anything."""


def commands():
    """Each command's arguments. A row's kind also says how many values it takes, and of what."""

    def stop(parser, *arguments, **options):
        raise _Built(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
        try:
            runpy.run_module("trainbus", run_name="__main__")
        except _Built as built:
            return dict(_commands_of(built.args[0], "$ trainbus"))


def _commands_of(parser, name):
    rows = []
    for action in sorted(parser._actions, key=lambda each: bool(each.option_strings)):
        if isinstance(action, argparse._SubParsersAction):
            for command, its in action.choices.items():
                yield from _commands_of(its, f"{name} {command}")
            continue
        takes = f"{1 if action.nargs is None else action.nargs} {(action.type or str).__name__}"
        kind = f"{'FLAG' if action.option_strings else 'POSITIONAL'} {takes}"
        default = None if action.required else repr(action.default)
        rows += [[each, kind, default] for each in action.option_strings or [action.dest]]
    yield name, rows
