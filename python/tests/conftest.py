import signal
from pathlib import Path

import pytest
from support import TINY, command

# A shell starts its background jobs with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def data(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("data")
    return Path(command("shapes", project=folder, imgsz=96, train_images=8, val_images=4)["data"])


@pytest.fixture(scope="session")
def photos(data: Path) -> list[Path]:
    return sorted((data.parent / "images" / "val").iterdir())


@pytest.fixture(scope="session")
def weights(data: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """What the command trains with the options TINY."""
    return Path(
        command("train", data=data, model="yolov8n", project=tmp_path_factory.mktemp("runs"), **TINY)["weights"]
    )
