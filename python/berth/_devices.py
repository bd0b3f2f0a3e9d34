from dataclasses import dataclass, field, fields
from typing import Any

from berth import _native
from berth._console import QUIET


@dataclass(frozen=True)
class Device:
    """The CPU or a card. What is not known of it is None."""

    name: str | None  #: Such as "/device:GPU:0", for `device=`. It is None for a card that is hidden from this process.
    type: str  #: "CPU" or "GPU".
    model: str
    is_default: bool  #: Whether device="auto" would take it now.
    total_memory_bytes: int | None = None
    free_memory_bytes: int | None = None
    load_percent: int | None = None
    state: str | None = None
    smi_index: int | None = None  #: The number that nvidia-smi gives the card.
    uuid: str | None = None
    #: Those that use the card, each with its "pid", "user", "name" and "memory_bytes".
    processes: list[dict[str, Any]] = field(default_factory=list)


def devices() -> list[Device]:
    """The CPU and then each card, as `berth devices` lists them. It opens none of them."""
    _, listing = _native.run("devices", {}, QUIET, None) or ("", {})
    known = {each.name for each in fields(Device)}
    return [
        Device(
            is_default=row["name"] is not None and row["name"] == listing["default"],
            **{key: value for key, value in row.items() if key in known},
        )
        for row in listing["devices"]
    ]
