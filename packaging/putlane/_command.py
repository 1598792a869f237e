"""The `putlane` command of the wheel. The installed tree is this package's folder."""

import os
import signal
import sys
from pathlib import Path

TREE = Path(__file__).absolute().parent
PROGRAM = TREE / "bin" / "putlane"


def main() -> None:
    # Python ignores these, and the program that `putlane run` starts would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(PROGRAM, [str(PROGRAM), *sys.argv[1:]])
