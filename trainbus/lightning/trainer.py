"""Lightning's own `Trainer`, with the callback added."""

import contextlib
import functools
import importlib
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from trainbus import Explanation
from trainbus._plugins.explaining import Explained, Question
from trainbus._plugins.patching import patched
from trainbus._plugins.run import own_folder
from trainbus.lightning.callback import TrainbusCallback
from trainbus.lightning.packages import installed, package_of, part_of, require_supported


def _base_in(package: str) -> Any:
    """Lightning's `Trainer`, from its module, since a script may replace `package.Trainer`."""
    return importlib.import_module(f"{package}.trainer.trainer").Trainer


if TYPE_CHECKING:
    from lightning.pytorch import Trainer as _Base

    _Mixin = _Base
else:
    _Base, _Mixin = _base_in(installed()[0]), object


class _WithCallback(_Mixin):  # type: ignore[misc, valid-type]
    callbacks: list[Any]

    def __new__(cls, **arguments: Any) -> Self:
        values = arguments.values()
        given = [x for each in values for x in (each if isinstance(each, list | tuple) else [each])]
        given = [each for each in given if not isinstance(each, TrainbusCallback)]
        package = next(filter(None, map(package_of, given)), None)
        made: Self = object.__new__(_class_for(package) if package and cls is Trainer else cls)
        if not isinstance(made, cls):
            made.__init__(**arguments)  # type: ignore[misc]
        return made

    def __init__(
        self, *, subscribers: Iterable[object] = (), prefetch: bool = False, **arguments: Any
    ) -> None:
        require_supported(str(package_of(self)))
        self.subscribers, self.prefetch, self._arguments = tuple(subscribers), prefetch, arguments
        self.run_folder: Path | None = None
        """The run folder of the latest `fit`."""
        self._callback = TrainbusCallback(subscribers=self.subscribers)
        # Lightning adds its own callbacks to the very list that it is given.
        lists = {name: list(each) for name, each in arguments.items() if type(each) is list}
        super().__init__(**arguments | lists)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle for `ddp_spawn`. The other package's class is made at run time, with no name."""
        kind = package_of(self) if type(self).__module__ == __name__ else type(self)
        return _unpickled, (kind,), vars(self)

    def _serve(self, model: Any) -> None:
        """Switch to the `Trainer` of the model's own package, if both packages are installed."""
        is_ours = type(self).__module__ == __name__
        if is_ours and (package := package_of(model)) not in (None, package_of(self)):
            self.__class__ = _class_for(package)
            own: dict[str, Any] = {"subscribers": self.subscribers, "prefetch": self.prefetch}
            _WithCallback.__init__(self, **own, **self._arguments)

    @contextlib.contextmanager
    def _plugged(self, model: Any, **settings: Any) -> Iterator[None]:
        self._serve(model)
        given = next((x for x in self.callbacks if isinstance(x, TrainbusCallback)), None)
        if not given:  # Checkpoint callbacks come last.
            self.callbacks.insert(
                len(self.callbacks) - len(self.checkpoint_callbacks), self._callback
            )
        try:
            with patched(given or self._callback, prefetch=self.prefetch, **settings):
                yield
        finally:
            self.callbacks = [each for each in self.callbacks if each is not self._callback]

    def fit(self, model: Any, *args: Any, **kwargs: Any) -> None:
        wants_last = kwargs.get("ckpt_path", args[3] if args[3:] else None) == "last"
        with self._plugged(model, wants_last=wants_last):
            if wants_last:  # The callback looks further, and says so if it finds nothing.
                warnings.filterwarnings("ignore", ".*there is no last checkpoint available")
            super().fit(model, *args, **kwargs)

    def validate(self, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._serve(model)
        return super().validate(model, *args, **kwargs)

    def test(self, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._plugged(model):
            return super().test(model, *args, **kwargs)

    def predict(self, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._serve(model)
        return super().predict(model, *args, **kwargs)

    def explain(
        self,
        step: int,
        model: Any,
        *args: Any,
        run: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> Explanation:
        """Explain a step, as `Engine.explain` does. Call it in place of `fit`, with its arguments.

        Args:
            step: The step's number, as the run folder and the messages give it.
            model: The module.
            run: The run folder. By default, that of this trainer's latest `fit`.
        """
        self._serve(model)
        own = own_folder(self.subscribers)
        question = Question(
            step, Path(run).resolve() if run else own.path if own else self.run_folder
        )
        silent = [part_of(self, "loggers.logger").DummyLogger() for _ in self.loggers]
        with (
            self._plugged(model, question=question),
            patched(self, _loggers=silent),
            contextlib.suppress(Explained),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "The dirpath has changed|Checkpoint directory")
            super().fit(model, *args, **kwargs)
        if question.answer is None:
            raise ValueError(
                f"The job ended before step {step}. Build it as it was for fit. explain cannot run "
                "under ddp_spawn."
            )
        return question.answer


class Trainer(_WithCallback, _Base):  # type: ignore[misc]
    """Lightning's `Trainer` with a `TrainbusCallback`, for a module of either of its packages.

    Args:
        subscribers: They get the loop's events. A `RunFolder` among them replaces the usual one.
        prefetch: Let workers load across the ends of epochs. trainbus then chooses the shuffles.
        **arguments: Those of Lightning's `Trainer`.
    """


@functools.cache
def _class_for(package: str) -> Any:
    if issubclass(Trainer, base := _base_in(package)):
        return Trainer
    return type("Trainer", (_WithCallback, base), {"__module__": __name__})


def _unpickled(kind: str | type) -> object:
    return object.__new__(_class_for(kind) if isinstance(kind, str) else kind)


def _signature() -> inspect.Signature:
    """Lightning's CLI and its PL_TRAINER_ variables find the arguments by the signature."""
    theirs, ours = map(inspect.signature, (_Base.__init__, _WithCallback.__init__))
    added = [ours.parameters[name] for name in ("subscribers", "prefetch")]
    return theirs.replace(parameters=[*theirs.parameters.values(), *added])


vars(_WithCallback.__init__)["__signature__"] = vars(_WithCallback.__new__)["__signature__"] = (
    _signature()
)
