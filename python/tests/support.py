"""The tests run against the installed package: see tests/package/check-python."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import pytest

COMMAND = Path(sysconfig.get_path("scripts")) / "berth"
CHECKOUT = Path(__file__).parents[2]
#: Options for a run that takes about a second.
TINY: dict[str, Any] = {"imgsz": 64, "batch": 4, "epochs": 2, "plots": False, "device": "cpu"}
#: Low enough for a hardly trained model to find something.
LOW_CONF = 1e-5


def command(*words: object, **options: object) -> Any:
    """Runs the `berth` that pip installed, and gives its JSON."""
    line = [str(COMMAND), *map(str, words), *(f"{key}={value}" for key, value in options.items()), "--json"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def python(script: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    """Runs a script in a process of its own."""
    line = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, timeout=300)


def bccd() -> Path:
    if "BERTH_TEST_DATA" not in os.environ:
        pytest.skip("BERTH_TEST_DATA is not set")
    return Path(os.environ["BERTH_TEST_DATA"]) / "bccd"
