"""A training run, as its callbacks see it."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from berth._metrics import Metrics
from berth.errors import InvalidArgument

Event = Literal[
    "on_train_start",
    "on_train_progress",
    "on_train_epoch_end",
    "on_fit_epoch_end",
    "on_model_save",
    "on_train_end",
    "on_val_end",
]
Callback = Callable[[Any], object]


class Trainer:
    """The state of a run. A callback may set `stop`, and the run then saves a checkpoint and returns."""

    def __init__(self, callbacks: Mapping[str, Sequence[Callback]]) -> None:
        self.stop = False
        self.save_dir = Path()
        self.names: dict[int, str] = {}
        self.epoch = 0  #: Counted from 0, as in Ultralytics.
        self.epochs = 0
        self.batch = 0  #: The batches that are done in this epoch, of `batches`.
        self.batches = 0
        self.images_per_s = math.nan
        self.seconds_left = math.nan
        self.losses: dict[str, float] = {}  #: The epoch's means so far, such as "train/box_loss".
        #: The next four are of the last finished epoch.
        self.metrics: dict[str, float] = {}  #: Such as "metrics/mAP50(B)" and "val/box_loss".
        self.lr: dict[str, float] = {}  #: Of weights, norm scales and biases: "lr/pg0" to "lr/pg2".
        self.fitness = math.nan
        self.is_best = False
        self._callbacks = callbacks
        self._plan: Mapping[str, Any] = {}
        self._has_weights = False

    @property
    def best(self) -> Path:
        return self.save_dir / "weights" / "best.safetensors"

    @property
    def last(self) -> Path:
        return self.save_dir / "weights" / "last.safetensors"

    def _has_callback(self, event: str) -> bool:
        return bool(self._callbacks.get(event))

    def _refuse_callbacks(self) -> None:
        for event in self._callbacks:
            if self._has_callback(event) and event not in ("on_train_end", "on_val_end"):
                raise InvalidArgument(f"a list of devices trains in other processes, which cannot call {event}")

    def _call(self, event: str) -> None:
        for callback in self._callbacks.get(event, ()):
            callback(self)

    def _named_losses(self, split: str, values: Sequence[float]) -> dict[str, float]:
        return {f"{split}/{name}_loss": value for name, value in zip(self._plan["loss_names"], values, strict=False)}

    def _notify(self, event: str, facts: Mapping[str, Any]) -> None:
        """The binding calls this on the thread that trains."""
        if event == "on_train_start":
            self._plan = facts
            self.save_dir = Path(facts["folder"]).absolute()
            self.names = dict(enumerate(facts["classes"]))
            self.epoch, self.epochs = facts["epochs_done"], facts["epochs"]
            self._has_weights = self.epoch > 0
        if "losses" in facts:
            self.epoch, self.epochs = facts["epoch"] - 1, facts["epochs"]
            self.batch, self.batches = facts["batch"], facts["batches"]
            self.images_per_s, self.seconds_left = facts["images_per_s"], facts["seconds_left"]
            self.losses = self._named_losses("train", facts["losses"])
        if event == "on_fit_epoch_end":
            self.metrics = Metrics(facts["scores"], self.names).results_dict
            self.fitness = self.metrics.pop("fitness")
            self.metrics.update(self._named_losses("val", facts["val_losses"]))
            self.lr = {f"lr/pg{group}": rate for group, rate in enumerate(facts["rates"])}
            self.is_best = facts["is_best"]
            self._has_weights = True
            self._call("on_train_epoch_end")
        self._call(event)
