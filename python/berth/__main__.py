"""The `berth` command, which is a compiled program inside the package."""

import os
import signal
import sys

from berth._paths import COMMAND


def main() -> None:
    # Python ignores these two, and the command and the programs that it starts would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(COMMAND, [str(COMMAND), *sys.argv[1:]])


if __name__ == "__main__":
    main()
