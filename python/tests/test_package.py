import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import CHECKOUT, COMMAND, TINY, bccd, command, python

import berth
from berth import YOLO


def test_the_readmes_script_runs_on_a_file_that_ultralytics_made() -> None:
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            Path("my_set", kind, split).mkdir(parents=True)
            for file in sorted((bccd() / "yolo" / kind / split).iterdir())[:8]:
                shutil.copy(file, Path("my_set", kind, split))
    shutil.copy(bccd() / "yolo" / "data.yaml", "my_set")
    Path("my_set/data.yaml").write_text(Path("my_set/data.yaml").read_text().replace("test: images/test\n", ""))
    shutil.copy(min(Path("my_set/images/val").iterdir()), "photo.jpg")
    shutil.copy(bccd() / "yolov8n.pt", "yolo11n.pt")

    script = (CHECKOUT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    assert "epochs=50" in script
    checks = """
assert model.names == {0: "Platelets", 1: "RBC", 2: "WBC"}
assert model.metrics.box.map50 > 0.6, model.metrics
assert len(model("photo.jpg")[0].boxes.xyxy) > 5
"""
    done = python(script.replace("epochs=50", "epochs=2") + checks)
    assert done.returncode == 0, done.stderr
    assert len(list(Path().rglob("best.onnx"))) == 1


def test_scores_have_ultralytics_names() -> None:
    options = {"data": bccd() / "yolo", "imgsz": 160, "classes": [1, 2]}
    expected = command("val", model=bccd() / "yolov8n.pt", **options)
    metrics = YOLO(bccd() / "yolov8n.pt").val(**options)
    box = metrics.box
    assert 0 < box.map75 < box.map50
    assert [box.map, box.map50, box.map75, box.mp, box.mr, metrics.best_conf] == [
        expected[key] for key in ("map50_95", "map50", "map75", "precision", "recall", "best_conf")
    ]
    assert box.ap_class_index.tolist() == [1, 2]
    assert box.maps.tolist() == [box.map] + [scores["map50_95"] for scores in expected["classes"]]
    assert metrics.results_dict["metrics/mAP50(B)"] == box.map50


def test_export_gives_the_commands_file(weights: Path) -> None:
    expected = Path(command("export", model=shutil.copy(weights, "a.safetensors"), imgsz="32,64", half=True)["path"])
    exported = YOLO(shutil.copy(weights, "b.safetensors")).export(format="onnx", imgsz=(32, 64), half=True)
    assert Path(exported).read_bytes() == expected.read_bytes()
    assert YOLO(YOLO("b.safetensors").export(format="pt")).names == YOLO(weights).names


@pytest.mark.parametrize("name", ["train", "val", "predict", "export"])
def test_the_options_are_the_commands(name: str) -> None:
    shown = subprocess.run([COMMAND, name, "--help"], capture_output=True, text=True, check=True).stdout
    assert [*berth.options(name), "json"] == re.findall(r"^  (\w+)=", shown, re.MULTILINE)
    assert all(option.meaning in shown for option in berth.options(name).values())


def test_errors_are_typed(data: Path, weights: Path) -> None:
    model = YOLO(weights)
    with pytest.raises(berth.InvalidArgument, match="unknown option 'epoch'. Did you mean 'epochs'"):
        model.train(data=data, epoch=1)
    with pytest.raises(ValueError, match="epochs=1.5: expected a whole number"):
        model.train(data=data, epochs=1.5)
    with pytest.raises(berth.InvalidArgument, match="lacks this option of Ultralytics"):
        model("photo.jpg", augment=True)
    with pytest.raises(berth.InvalidArgument, match="Berth downloads no weights"):
        YOLO("yolo11n.pt")
    with pytest.raises(berth.InvalidArgument, match="no trained weights"):
        YOLO("yolo11n.yaml").val(data=data)
    with pytest.raises(berth.InvalidArgument, match="no event 'on_epoch'"):
        model.add_callback("on_epoch", print)  # type: ignore[arg-type]
    with pytest.raises(berth.FileError, match="missing.jpg"):
        model("missing.jpg")
    Path("cut.safetensors").write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(OSError, match="cut.safetensors"):
        YOLO("cut.safetensors")
    with pytest.raises(berth.DeviceError, match="GPU:99"):
        model.val(data=data, device=99)
    assert model.ckpt_path == weights and not Path("runs").exists()


def test_a_file_name_need_not_be_utf8(weights: Path, photos: list[Path]) -> None:
    odd = os.fsdecode(b"caf\xe9")
    shutil.copy(weights, f"{odd}.safetensors")
    photo = str(shutil.copy(photos[0], odd + photos[0].suffix))
    assert YOLO(f"{odd}.safetensors")(photo)[0].path == photo


def test_devices_and_version() -> None:
    listed = command("devices")
    assert [device.name for device in berth.devices()] == [device["name"] for device in listed["devices"]]
    assert berth.devices()[0].total_memory_bytes == listed["devices"][0]["total_memory_bytes"]
    assert sum(device.is_default for device in berth.devices()) == (listed["default"] is not None)
    assert berth.__version__ == importlib.metadata.version("berth")
    assert Path(berth.__file__).with_name("py.typed").exists()


@pytest.mark.parametrize("modules", ["berth, torch", "torch, berth"])
def test_shares_a_process_with_pytorch(modules: str, data: Path, weights: Path) -> None:
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    script = f"""
import sys, {modules}
def step():
    layer = torch.nn.Conv2d(3, 4, 3)
    layer(torch.ones(1, 3, 8, 8)).sum().backward()
    assert layer.bias.grad.tolist() == [36] * 4
step()
model = berth.YOLO("yolov8n")
model.add_callback("on_fit_epoch_end", lambda _: step())
model.train(data=sys.argv[1], **{TINY})
"""
    done = python(script, data)
    assert done.returncode == 0, done.stderr
    assert Path("runs/detect/train/weights/best.safetensors").read_bytes() == weights.read_bytes()
