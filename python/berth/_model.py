import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, overload

from berth import _commands, _native
from berth._console import Console
from berth._metrics import Metrics
from berth._prediction import Prediction, Source
from berth._results import Results
from berth._trainer import Callback, Event, Trainer
from berth.errors import InvalidArgument

_SWITCHED_ON = ("true", "yes", "on", "1")
_SWITCHED_OFF = ("false", "no", "off", "0", "none")


class YOLO:
    """A detector: a weights file, such as Ultralytics' "yolo11n.pt", or an untrained network, such as "yolo11n".

    The keyword arguments of its methods are the options of the `berth` commands with the same names, which
    `berth.options("train")` lists. `verbose=False` leaves only warnings. No device is used until a method needs one.
    """

    task = "detect"

    def __init__(self, model: str | os.PathLike[str] = "yolov8n", task: str | None = None, verbose: bool = True):
        if task not in (None, self.task):
            raise InvalidArgument(f"the task is {task}, and Berth has only detect")
        self.verbose = verbose
        self.names: dict[int, str] = {}  #: The classes. An untrained network has none.
        self.ckpt_path: Path | None = None  #: The file of the weights that the model holds.
        self.overrides: dict[str, Any] = {}  #: Options for every later call. A call's own come first.
        self.trainer: Trainer | None = None  #: Of the last `train`.
        self.metrics: Metrics | None = None  #: Of the last `train` or `val`.
        self._architecture = os.fspath(model)
        self._callbacks: dict[str, list[Callback]] = {}
        self._data: dict[str, str] = {}
        self._checkpoint: Path | None = None
        self._prediction: Prediction | None = None
        self._hold(model)

    def to(self, device: object) -> "YOLO":
        """Makes `device` the default of later calls."""
        self.overrides["device"] = device
        return self

    def add_callback(self, event: Event, callback: Callback) -> None:
        """`callback` gets the Trainer, or the Metrics for "on_val_end".

        It runs on the thread that called the model. If it raises, training saves a checkpoint and raises the same.
        """
        if event not in get_args(Event):
            raise InvalidArgument(f"there is no event '{event}', expected one of {', '.join(get_args(Event))}")
        self._callbacks.setdefault(event, []).append(callback)

    def clear_callback(self, event: Event) -> None:
        self._callbacks.pop(event, None)

    def reset_callbacks(self) -> None:
        self._callbacks.clear()

    def train(self, **options: Any) -> Metrics:
        """Trains as `berth train` does. The model then holds the best epoch's weights, and this gives their scores.

        Ctrl-C saves a checkpoint and raises KeyboardInterrupt, and the model holds the best weights so far.
        `resume=True` goes on with this model's last run.
        """
        arguments, verbose = self._arguments(options)
        resume = _commands.to_settings({"resume": arguments.get("resume")})["resume"].lower()
        if resume in _SWITCHED_ON and self._checkpoint is not None:
            arguments["resume"] = self._checkpoint
        elif resume in _SWITCHED_OFF or (resume in _SWITCHED_ON and self._model.endswith(".safetensors")):
            arguments["model"] = self._model

        self._prediction = None  # Its memory is better spent on training.
        trainer = self.trainer = Trainer(self._callbacks)
        try:
            report = _commands.run("train", arguments, verbose, trainer)
            if not trainer._plan:
                self._follow_ranks(trainer, arguments, report)
        finally:
            self._follow(trainer)
        self.metrics = Metrics({**report, "folder": str(trainer.save_dir)}, self.names)
        trainer._call("on_train_end")
        return self.metrics

    def val(self, **options: Any) -> Metrics:
        """Scores the model as `berth val` does. After `train`, `data` is by default what it trained on."""
        arguments, verbose = self._arguments(options)
        if arguments.get("data") is None and "cfg" not in arguments:
            arguments.pop("data", None)
            arguments = {**self._data, **arguments}
        self.metrics = Metrics(_commands.run("val", {**arguments, "model": self._weights()}, verbose), self.names)
        for callback in self._callbacks.get("on_val_end", ()):
            callback(self.metrics)
        return self.metrics

    def export(self, format: str = "onnx", **options: Any) -> str:
        """Writes the model as `berth export` does, and gives the file's path."""
        verbose = options.pop("verbose", self.verbose)
        return str(_commands.run("export", {**options, "format": format, "model": self._weights()}, verbose)["path"])

    @overload
    def predict(
        self, source: Source | Sequence[Source], stream: Literal[False] = False, **options: Any
    ) -> list[Results]: ...
    @overload
    def predict(
        self, source: Source | Sequence[Source], stream: Literal[True], **options: Any
    ) -> Iterator[Results]: ...
    def predict(
        self, source: Source | Sequence[Source], stream: bool = False, **options: Any
    ) -> list[Results] | Iterator[Results]:
        """Finds objects as `berth predict` does, but writes no file unless an option such as `save=True` asks for one.

        A source is a PIL image, a BGR array, or whatever the command takes: the path of an image, a video or a folder,
        a glob, a camera's number or a stream's URL. `stream=True` gives each result as it is made, and keeps none.
        """
        arguments = {**self.overrides, **options}
        prediction = self._prediction
        settings = _commands.to_settings(arguments)
        if prediction is None or prediction.settings != settings:
            prediction = self._prediction = Prediction(self._weights(), settings, self.verbose, prediction)
        return prediction.stream(source, self.names) if stream else prediction.all(source, self.names)

    __call__ = predict

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for another process, loads the weights again."""
        return {**self.__dict__, "_prediction": None}

    def __repr__(self) -> str:
        return f"YOLO({self._model!r})"

    @property
    def _model(self) -> str:
        return self._architecture if self.ckpt_path is None else os.fspath(self.ckpt_path)

    def _weights(self) -> str:
        if self.ckpt_path is None:
            raise InvalidArgument(f"{self._architecture} has no trained weights. Train it, or give YOLO a weights file")
        return os.fspath(self.ckpt_path)

    def _arguments(self, options: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        arguments = {**self.overrides, **options}
        if "model" in arguments:
            raise InvalidArgument(f"model={arguments['model']}: give the model to YOLO(), and not to its methods")
        return arguments, arguments.pop("verbose", self.verbose)

    def _hold(self, model: str | os.PathLike[str]) -> None:
        classes = _native.inspect(os.fspath(model), Console(self.verbose))
        self.ckpt_path = None if classes is None else Path(model).absolute()
        self.names = dict(enumerate(classes or ()))
        self._prediction = None

    def _follow_ranks(self, trainer: Trainer, arguments: dict[str, Any], report: dict[str, Any]) -> None:
        """A run in other processes has sent no events."""
        trainer._plan = {key: os.path.abspath(arguments[key]) for key in ("data", "val_data") if arguments.get(key)}
        trainer.save_dir = Path(report["folder"]).absolute()
        trainer._has_weights = True

    def _follow(self, trainer: Trainer) -> None:
        """Takes what a run left, however it ended."""
        if not (trainer._plan or trainer._has_weights):
            return
        self._data = {key: trainer._plan[key] for key in ("data", "val_data") if trainer._plan.get(key)}
        self._checkpoint = trainer.last
        if trainer._has_weights and trainer.best.exists():
            self._hold(trainer.best)
