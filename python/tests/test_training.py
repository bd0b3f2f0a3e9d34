import os
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
from support import LOW_CONF, TINY, command, python

import berth
from berth import YOLO, Trainer


def test_gives_the_commands_weights_and_then_holds_them(data: Path, weights: Path, photos: list[Path]) -> None:
    model = YOLO("yolov8n")
    assert model.names == {}
    metrics = model.train(data=data, **TINY)

    best = Path("runs/detect/train/weights/best.safetensors").absolute()
    assert best.read_bytes() == weights.read_bytes()
    assert model.ckpt_path == best
    assert metrics.save_dir == best.parents[1]
    assert sorted(model.names.values()) == ["circle", "square", "triangle"]

    os.chdir("runs")
    found = model(photos[0], conf=LOW_CONF)[0].boxes.data
    assert len(found) > 0
    np.testing.assert_array_equal(found, YOLO(weights)(photos[0], conf=LOW_CONF)[0].boxes.data)
    assert model.val().report == command("val", model=weights, data=data) | _timing(model.metrics)


def _timing(metrics: berth.Metrics | None) -> dict[str, Any]:
    assert metrics is not None
    return {key: value for key, value in metrics.report.items() if key == "ms_per_image"}


def test_callbacks_see_each_epoch_in_order(data: Path) -> None:
    model = YOLO("yolov8n", verbose=False)
    seen: list[tuple[str, int]] = []
    model.add_callback("on_train_start", lambda trainer: seen.append(("start", trainer.epochs)))
    model.add_callback("on_fit_epoch_end", lambda trainer: seen.append(("epoch", trainer.epoch)))
    model.add_callback("on_model_save", lambda trainer: seen.append(("saved", trainer.last.exists())))
    model.add_callback("on_train_end", lambda trainer: seen.append(("end", model.ckpt_path == trainer.best)))
    model.train(data=data, **TINY)

    assert seen == [("start", 2), ("epoch", 0), ("saved", True), ("epoch", 1), ("saved", True), ("end", True)]
    assert model.trainer is not None
    header, *_, last = (line.split(",") for line in (model.trainer.save_dir / "results.csv").read_text().splitlines())
    row = dict(zip(header, last, strict=True))
    for key, value in (model.trainer.losses | model.trainer.metrics | model.trainer.lr).items():
        assert value == pytest.approx(float(row[key]), rel=1e-3, abs=1e-5), key


@pytest.mark.parametrize("how", ["ctrl-c", "exception", "stop"])
def test_an_interrupted_run_saves_and_resumes_to_the_same_weights(how: str, data: Path, weights: Path) -> None:
    def interrupt(trainer: Trainer) -> None:
        if how == "ctrl-c":
            signal.raise_signal(signal.SIGINT)
        elif how == "exception":
            raise ZeroDivisionError
        trainer.stop = True

    model = YOLO("yolov8n", verbose=False)
    model.add_callback("on_fit_epoch_end", interrupt)
    if how == "stop":
        assert model.train(data=data, **TINY).box.map >= 0
    else:
        with pytest.raises(KeyboardInterrupt if how == "ctrl-c" else ZeroDivisionError):
            model.train(data=data, **TINY)
    assert model.trainer is not None and model.trainer.epoch == 0
    assert model.ckpt_path == model.trainer.best
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    model.reset_callbacks()
    model.train(resume=True)
    assert model.trainer.best.read_bytes() == weights.read_bytes()


def test_other_threads_run_during_training_and_can_interrupt_it(data: Path) -> None:
    def interrupt() -> None:
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)

    model = YOLO("yolov8n", verbose=False)
    model.add_callback("on_train_start", lambda _: threading.Thread(target=interrupt).start())
    with pytest.raises(KeyboardInterrupt):
        model.train(data=data, **TINY | {"epochs": 1000, "patience": 0})
    assert model.trainer is not None and model.trainer.last.exists() and model.trainer.epoch < 100


def test_the_gil_is_released(data: Path) -> None:
    model = YOLO("yolov8n", verbose=False)
    training = threading.Thread(target=lambda: model.train(data=data, **TINY))
    turns = 0
    started = time.monotonic()
    training.start()
    while training.is_alive():
        time.sleep(0.001)
        turns += 1
    assert model.metrics is not None
    # Messages and callbacks alone would give this thread a few dozen turns a second.
    assert turns > 100 * (time.monotonic() - started)


def test_a_schedulers_sigterm_ends_the_process_after_a_checkpoint(data: Path) -> None:
    script = f"""
import signal, sys, berth
model = berth.YOLO("yolov8n")
model.add_callback("on_train_start", lambda _: signal.raise_signal(signal.SIGTERM))
model.train(data=sys.argv[1], **{TINY})
"""
    assert python(script, data).returncode == -signal.SIGTERM
    assert Path("runs/detect/train/weights/last.safetensors").exists()


def test_each_run_may_have_its_own_memory_limit(data: Path, weights: Path, photos: list[Path]) -> None:
    script = f"""
import sys, berth
model = berth.YOLO(sys.argv[2])
model(sys.argv[3], device="cpu")
options = dict({TINY}, data=sys.argv[1], epochs=1)
try:
    model.train(memory_limit="16MiB", **options)
    sys.exit("it trained in 16 MiB")
except berth.OutOfMemory as error:
    assert "limit 16" in str(error), error
assert model.train(memory_limit="256MiB", **options).report["peak_reserved_bytes"] <= 256 << 20
model.val(device="cpu")
model.val(device="cpu", memory_fraction=0.5)
"""
    done = python(script, data, weights, photos[0])
    assert done.returncode == 0, done.stderr
    limits = [
        line.removeprefix("memory     at most ") for line in done.stderr.splitlines() if line.startswith("memory ")
    ]
    assert limits[1:4] == ["16.0 MiB", "256.0 MiB", "256.0 MiB"]
    assert limits[4].endswith("GiB")


def test_a_list_of_devices_trains_in_other_processes(data: Path) -> None:
    model = YOLO("yolov8n", verbose=False)
    options = TINY | {"data": data, "device": ["cpu", "cpu"], "epochs": 1}
    model.add_callback("on_fit_epoch_end", print)
    with pytest.raises(berth.InvalidArgument, match="cannot call on_fit_epoch_end"):
        model.train(**options)
    model.reset_callbacks()
    assert model.train(**options).report["ranks"] == 2
    assert model.val().report["images"] == 4


def test_a_notebook_gets_one_bar_that_is_updated(
    data: Path, monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str]
) -> None:
    shown: list[dict[str, str]] = []
    updates: list[dict[str, str]] = []

    def display(bar: dict[str, str], raw: bool, display_id: bool) -> Any:
        shown.append(bar)
        return SimpleNamespace(update=lambda bar, raw: updates.append(bar))

    ipython = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1), display=SimpleNamespace(display=display))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    YOLO("yolov8n").train(data=data, **TINY)

    assert len(shown) == 1
    assert any("<progress" in bar["text/html"] and "img/s" in bar["text/html"] for bar in shown + updates)
    assert updates[-1]["text/html"] == ""
    out, err = capfd.readouterr()
    assert "mAP50-95" in out and "\x1b" not in out + err


def test_verbose_false_leaves_only_warnings(data: Path, capsys: pytest.CaptureFixture[str]) -> None:
    YOLO("yolov8n").train(data=data, verbose=False, **TINY | {"imgsz": 60, "epochs": 1})
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("berth: warning: ") and all(line.startswith("berth: ") for line in err.splitlines())
