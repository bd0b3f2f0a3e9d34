"""Runs the commands of `berth` in this process. A keyword argument is one of their `key=value` options."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from berth import _native
from berth._console import TERMINAL, Console, show
from berth._paths import COMMAND
from berth._trainer import Trainer
from berth.errors import BerthError, DeviceError, InvalidArgument, OutOfMemory

_ERRORS_BY_EXIT_CODE: dict[int, type[BerthError]] = {2: InvalidArgument, 3: DeviceError, 4: OutOfMemory}


class Option(NamedTuple):
    default: str  #: As the command's help shows it. It is empty if Berth chooses the value.
    meaning: str


def options(command: str) -> dict[str, Option]:
    """The keyword arguments of "train", "val", "predict" or "export"."""
    return {name: Option(default, meaning) for name, default, meaning in _native.options(command)}


def _to_text(value: object) -> str:
    if type(value) in (int, float, str):  # The usual case, which a loop over frames pays for at every call.
        return str(value)
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        value = value.tolist()
    if isinstance(value, list | tuple | range | set):
        return f"[{','.join(map(_to_text, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def to_settings(arguments: Mapping[str, object]) -> dict[str, str]:
    """What one would type for the arguments. An empty string leaves an option at its default, as None does."""
    settings = {key: _to_text(value) or "None" for key, value in arguments.items()}
    for key, text in settings.items():
        if "\0" in text:
            raise InvalidArgument(f"{key} holds a null character")
    return settings


def run(command: str, arguments: Mapping[str, object], verbose: bool, trainer: Trainer | None = None) -> dict[str, Any]:
    """Prints what the command prints, and gives the object that its --json prints."""
    settings = to_settings(arguments)
    console = Console(verbose)
    try:
        report = _native.run(command, settings, console, trainer)
    finally:
        # The process lives on after the work, so other jobs get the memory back now.
        with contextlib.suppress(DeviceError):
            _native.release_memory(console)
    if report is None:
        if trainer is not None:
            trainer._refuse_callbacks()
        return _run_ranks(command, settings, console)
    text, fields = report
    if verbose:
        show(text, sys.stdout)
    return fields


def _run_ranks(command: str, settings: Mapping[str, str], console: Console) -> dict[str, Any]:
    """A list of devices needs a process for each, so the `berth` program does the work."""
    words = [os.fspath(COMMAND), command, "--json", *(f"{key}={text}" for key, text in settings.items())]
    # Its messages come before the report, so one pipe can carry both.
    messages = None if console.kind == TERMINAL else subprocess.STDOUT
    report: dict[str, Any] = {}

    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=messages, text=True, errors="replace") as ranks:

        def read_to_end() -> None:
            for line in ranks.stdout or ():
                if line.startswith('{"'):
                    report.update(json.loads(line))
                else:
                    (console.log if line.startswith("berth: ") else console.write)(line)

        try:
            read_to_end()
        except KeyboardInterrupt:
            ranks.send_signal(signal.SIGINT)
            read_to_end()
            raise
    if ranks.returncode != 0:
        error = _ERRORS_BY_EXIT_CODE.get(ranks.returncode, BerthError)
        raise error(report.get("error", f"the ranks of `berth {command}` ended with status {ranks.returncode}"))
    return report
