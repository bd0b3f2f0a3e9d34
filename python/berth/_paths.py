"""Where the package keeps its compiled parts."""

from pathlib import Path

LIBRARIES = Path(__file__).absolute().parent / "lib"
COMMAND = LIBRARIES.parent / "bin" / "berth"
