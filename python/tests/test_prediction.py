import json
import pickle
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from PIL import Image
from support import LOW_CONF, bccd, command

import berth
from berth import YOLO

#: With these, every image has 20 detections.
OPTIONS = {"conf": LOW_CONF, "iou": 1, "max_det": 20, "imgsz": 160}


@pytest.fixture
def weights() -> Path:
    """Trained ones, since what a hardly trained model finds does not depend on the image."""
    return bccd() / "yolov8n.pt"


@pytest.fixture
def photos() -> list[Path]:
    Path("photos").mkdir()
    return [Path(shutil.copy(photo, "photos")) for photo in sorted((bccd() / "yolo/images/val").iterdir())[:3]]


@pytest.fixture
def model(weights: Path) -> YOLO:
    model = YOLO(weights, verbose=False)
    model.overrides.update(OPTIONS)
    return model


@pytest.fixture
def frame(photos: list[Path]) -> Any:
    """In BGR order, wider than high, and also in photo.png."""
    image = Image.open(photos[0]).resize((96, 72))
    image.save("photo.png")
    return np.array(image)[..., ::-1].copy()


def test_finds_what_the_command_finds(model: YOLO, weights: Path, photos: list[Path]) -> None:
    expected = command("predict", model=weights, source=photos[0].parent, save=False, **OPTIONS)
    results = model(photos[0].parent)
    assert [result.path for result in results] == [image["path"] for image in expected["images"]]
    for result, image in zip(results, expected["images"], strict=True):
        assert len(result) == 20
        assert result.boxes.xyxy.tolist() == [box["box"] for box in image["boxes"]]
        assert result.boxes.conf.tolist() == [box["score"] for box in image["boxes"]]
        assert [result.names[int(box.cls)] for box in result.boxes] == [box["name"] for box in image["boxes"]]
    assert not Path("runs").exists()


def test_every_form_of_an_image_gives_the_same(model: YOLO, frame: Any) -> None:
    expected = model("photo.png")[0]
    assert expected.orig_shape == (72, 96)
    padded = np.zeros((80, 100, 3), np.uint8)
    padded[3:75, 2:98] = frame
    read_only = frame.copy()
    read_only.flags.writeable = False
    forms = [
        frame,
        read_only,
        Path("photo.png"),
        Image.open("photo.png"),
        Image.open("photo.png").convert("RGBA"),
        padded[3:75, 2:98],
        frame[..., ::-1].copy()[..., ::-1],
        frame[::-1].copy()[::-1],
        np.asfortranarray(frame),
        np.dstack([frame, frame[..., 0]]),
    ]
    for form in forms:
        result = model(form)[0]
        np.testing.assert_array_equal(result.boxes.data, expected.boxes.data)
        np.testing.assert_array_equal(result.orig_img, frame)
        assert result.orig_img.flags.c_contiguous
    assert [len(result) for result in model(forms)] == [20] * len(forms)
    assert len(model(np.stack([frame, frame]))) == 2
    assert not np.array_equal(model(frame[..., ::-1])[0].boxes.data, expected.boxes.data)
    np.testing.assert_array_equal(model(frame[..., 0])[0].boxes.data, model(frame[..., [0, 0, 0]])[0].boxes.data)
    assert model([]) == []


@pytest.mark.parametrize(
    "source",
    [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 8, 3), np.uint8), Image.new("I", (8, 8)), None],
)
def test_refuses_what_is_no_image(model: YOLO, source: Any) -> None:
    with pytest.raises(berth.InvalidArgument, match="expected"):
        model(source)


def test_options_apply_to_one_call(model: YOLO, frame: Any, capsys: pytest.CaptureFixture[str]) -> None:
    assert len(model(frame, max_det=np.int64(3), verbose=True)[0]) == 3
    assert set(model(frame, classes=[1], verbose=True)[0].boxes.cls.tolist()) == {1}
    assert capsys.readouterr().err.count("model  ") == 1, "the weights are loaded once"
    assert len(model(frame)[0]) == 20
    nothing = model(frame, conf=1)[0]
    assert nothing.boxes.xyxy.shape == (0, 4) and nothing.boxes.xywhn.shape == (0, 4)
    np.testing.assert_array_equal(nothing.plot(), frame)


def test_boxes_come_in_ultralytics_forms() -> None:
    boxes = berth.Boxes(np.array([[10, 20, 30, 60, 0.5, 2], [0, 0, 200, 100, 0.25, 1]], np.float32), (100, 200))
    assert boxes.xywh.tolist() == [[20, 40, 20, 40], [100, 50, 200, 100]]
    np.testing.assert_allclose(boxes.xyxyn[0], [0.05, 0.2, 0.15, 0.6], rtol=1e-6)
    np.testing.assert_allclose(boxes.xywhn[0], [0.1, 0.4, 0.1, 0.4], rtol=1e-6)
    assert type(boxes.xyxy.cpu().numpy()) is np.ndarray and boxes.xyxy.dtype == np.float32
    assert [(int(box.cls), float(box.conf), box.xyxy.shape) for box in boxes] == [(2, 0.5, (1, 4)), (1, 0.25, (1, 4))]
    assert boxes[boxes.conf > 0.3].cls.tolist() == [2]
    assert isinstance(boxes.conf.max(), np.float32)

    result = berth.Results(np.zeros((100, 200, 3), np.uint8), boxes, {1: "cat", 2: "dog"}, "pets.jpg")
    assert result.verbose() == "1 cat, 1 dog"
    box = {"x1": 10, "y1": 20, "x2": 30, "y2": 60}
    assert json.loads(result[0].to_json()) == [{"name": "dog", "class": 2, "confidence": 0.5, "box": box}]


def test_plot_and_save_draw_what_the_command_draws(model: YOLO, weights: Path, frame: Any) -> None:
    drawn = command("predict", model=weights, source="photo.png", **OPTIONS)["images"][0]["picture"]
    before = frame.copy()
    result = model(frame)[0]
    assert Path(result.save()).read_bytes() == Path(drawn).read_bytes()
    np.testing.assert_array_equal(np.array(Image.open(result.save("new/plot.png")))[..., ::-1], result.plot())
    assert not np.array_equal(result.plot(), result.plot(labels=False))
    np.testing.assert_array_equal(frame, before)


@pytest.mark.parametrize("in_memory", [False, True])
def test_save_writes_the_commands_files(model: YOLO, frame: Any, in_memory: bool) -> None:
    result = model(frame if in_memory else "photo.png", save=True, save_txt=True)[0]
    stem = "image0" if in_memory else "photo"
    assert result.save_dir == Path("runs/detect/predict").absolute()
    assert Image.open(result.save_dir / f"{stem}.jpg").size == (96, 72)
    assert len((result.save_dir / "labels" / f"{stem}.txt").read_text().splitlines()) == 20


def test_a_long_list_reads_its_images_again(model: YOLO, frame: Any) -> None:
    Path("many").mkdir()
    for number in range(40):
        shutil.copy("photo.png", f"many/{number:02}.png")
    results = model("many")
    np.testing.assert_array_equal(results[-1].orig_img, frame)
    Path("many/38.png").unlink()
    with pytest.raises(berth.FileError, match="38.png"):
        results[38].plot()


def test_a_video_streams_frame_by_frame(model: YOLO, frame: Any) -> None:
    encode = ["ffmpeg", "-v", "error", "-loop", "1", "-i", "photo.png", "-frames:v", "5", "-c:v", "png", "clip.mkv"]
    subprocess.run(encode, check=True, stdin=subprocess.DEVNULL)
    stream = model("clip.mkv", stream=True, vid_stride=2)
    first = next(stream)
    np.testing.assert_array_equal(first.orig_img, frame)
    np.testing.assert_array_equal(first.boxes.data, model(frame)[0].boxes.data)
    assert [first.frame] + [result.frame for result in stream] == [0, 2, 4]


def test_threads_and_copies_share_a_model(model: YOLO, frame: Any) -> None:
    expected = model(frame)[0].boxes.data
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(model, [frame] * 8):
            np.testing.assert_array_equal(results[0].boxes.data, expected)
    copied = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(copied(frame)))[0].boxes.data, expected)
