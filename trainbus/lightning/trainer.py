"""A subclass of Lightning's own `Trainer`, whose training loop is trainbus's."""

import contextlib
import functools
import importlib
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from trainbus import Explanation
from trainbus._adapting.job import Question
from trainbus._adapting.patching import patched
from trainbus.lightning.fit import Fit
from trainbus.lightning.packages import package_for, package_of, part_of
from trainbus.lightning.resuming import Request

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule
    from lightning.pytorch import Trainer as _Base
else:
    _Base = object

STRATEGIES = "SingleDeviceStrategy", "DDPStrategy"


class Trainer(_Base):  # type: ignore[misc]
    """Takes the place of Lightning's `Trainer`, for a module of either of its packages.

    It gives the same numbers, and leaves a run folder in `log_dir`. With `ckpt_path="last"`, or a
    checkpoint's path, a killed run goes on to the same bits.

    Args:
        subscribers: Attached to the engine. A `RunFolder` among them replaces the usual one.
        prefetch: As for `Engine.fit`. The shuffles are then not Lightning's.
        **arguments: Those of Lightning's `Trainer`.
    """

    def __new__(cls, **arguments: Any) -> Self:
        made: Self = object.__new__(_with_base(cast(type, cls), package_for(arguments.values())))
        return made

    def __init__(
        self, *, subscribers: Iterable[object] = (), prefetch: bool = False, **arguments: Any
    ) -> None:
        _refuse_by_name(arguments)
        self.subscribers, self.prefetch, self._arguments = tuple(subscribers), prefetch, arguments
        self.run_folder: Path | None = None
        """That of the latest `fit`."""
        self._request = Request()
        self._explanation: Explanation | None = None
        # Lightning adds its own callbacks to the very list that it is given.
        lists = {name: list(each) for name, each in arguments.items() if type(each) is list}
        super().__init__(**arguments | lists)
        _refuse_strategy(self.strategy)

    def __reduce__(self) -> tuple[Any, ...]:
        """For `ddp_spawn`. The class is made at run time, so pickle cannot find it by its name."""
        return _unpickled, (type(self).__bases__[0], package_of(self)), vars(self)

    def _serve(self, model: "LightningModule | None") -> None:
        """With both packages imported, only the module shows which one is meant."""
        if (package := package_of(model)) not in (None, package_of(self)):
            self.__class__ = _with_base(type(self).__bases__[0], package)
            own: dict[str, Any] = {"subscribers": self.subscribers, "prefetch": self.prefetch}
            Trainer.__init__(self, **own, **self._arguments)

    def fit(self, model: "LightningModule", *args: Any, **kwargs: Any) -> None:
        self._serve(model)
        given = inspect.signature(super().fit).bind(model, *args, **kwargs).arguments
        wants_last = given.get("ckpt_path") == "last"
        request = Request(wants_last, self._request.question, self._request.folder)
        with patched(self, _request=request), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*there is no last checkpoint available")
            super().fit(model, *args, **kwargs)

    def validate(self, model: "LightningModule | None" = None, *args: Any, **kwargs: Any) -> Any:
        self._serve(model)
        return super().validate(model, *args, **kwargs)

    def test(self, model: "LightningModule | None" = None, *args: Any, **kwargs: Any) -> Any:
        self._serve(model)
        return super().test(model, *args, **kwargs)

    def predict(self, model: "LightningModule | None" = None, *args: Any, **kwargs: Any) -> Any:
        self._serve(model)
        return super().predict(model, *args, **kwargs)

    def explain(
        self,
        step: int,
        model: "LightningModule",
        *args: Any,
        run: str | os.PathLike[str] | None = None,
        skipped: int = False,
        **kwargs: Any,
    ) -> Explanation:
        """As `Engine.explain`. Call it in place of `fit`, with the step before `fit`'s arguments.

        Args:
            step: The step's number, as the run folder and the messages give it.
            model: The module.
            run: The run folder. By default, that of this trainer's latest `fit`.
            skipped: As for `Engine.explain`.
        """
        self._serve(model)
        folder = Path(run) if run else self.run_folder
        request = Request(question=Question(step, skipped), folder=folder)
        silent = [part_of(self, "loggers.logger").DummyLogger() for _ in self.loggers]
        with patched(self, _request=request, _loggers=silent), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The dirpath has changed|Checkpoint directory")
            self.fit(model, *args, **kwargs)
        if self._explanation is None:
            raise ValueError("explain needs a job that trains, and cannot run under ddp_spawn.")
        return self._explanation

    def _run(self, model: "LightningModule", *args: Any, **kwargs: Any) -> Any:
        tuners = [each for each in self.callbacks if hasattr(each, "_early_exit")]
        if self.state.fn != "fit" or any(each._early_exit for each in tuners):
            return super()._run(model, *args, **kwargs)  # A Tuner's trials are Lightning's own.
        for each in tuners:
            _refuse(f"the callback {type(each).__name__}", "Use Lightning's Tuner before fit.")
        if "dataloader_iter" in inspect.signature(model.training_step).parameters:
            _refuse("training_step(dataloader_iter)", "Take a batch.")
        fit = Fit(self, self._request, kwargs.get("weights_only"))
        with fit.in_place_of_the_loop(), self._without_the_usual_bar():
            super()._run(model, *args, **kwargs)
        self._explanation = fit.explanation
        return None

    @contextlib.contextmanager
    def _without_the_usual_bar(self) -> Iterator[None]:
        """The run folder shows the progress, unless the script has chosen a bar."""
        bar, given = self.progress_bar_callback, self._arguments.get("callbacks") or []
        chosen = bar in (given if isinstance(given, list | tuple) else [given])
        self._shows_progress = bar is not None and not chosen
        if self._shows_progress:
            self.callbacks.remove(bar)
        try:
            yield
        finally:
            if self._shows_progress and self.progress_bar_callback is None:
                self.callbacks.insert(0, bar)


@functools.cache
def _with_base(kind: type, package: str) -> Any:
    if any(each.__module__.startswith(package) for each in kind.__mro__):
        return kind
    # Not the package's own name, which a script may have set to this class.
    base = importlib.import_module(f"{package}.trainer.trainer").Trainer
    # Lightning finds its PL_TRAINER_ variables by the signature.
    members = {"__module__": __name__, "__signature__": inspect.signature(base)}
    return type(kind.__name__, (kind, base), members)


def _unpickled(kind: type, package: str) -> object:
    return object.__new__(_with_base(kind, package))


def _refuse(what: str, remedy: str) -> None:
    raise NotImplementedError(f"trainbus.lightning.Trainer cannot honour {what}. {remedy}")


def _refuse_by_name(arguments: dict[str, Any]) -> None:
    """Before Lightning asks for their packages or devices."""
    if package_of(arguments.get("strategy")):
        _refuse_strategy(arguments["strategy"])
    for name in ("strategy", "accelerator"):
        value = arguments.get(name)
        if isinstance(value, str) and any(x in value for x in ("deepspeed", "fsdp", "tpu", "xla")):
            _refuse(f"{name}={value!r}", "Use one device or DDP, or Lightning's own Trainer.")


def _refuse_strategy(strategy: object) -> None:
    kinds = type(strategy).__mro__
    nearest = next(each for each in kinds if each.__module__.startswith(str(package_of(strategy))))
    if nearest.__name__ not in STRATEGIES:
        _refuse(
            f"strategy={kinds[0].__name__}", "Use one device or DDP, or Lightning's own Trainer."
        )
