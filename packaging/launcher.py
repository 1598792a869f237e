"""The `putlane` command of the wheel. The installed tree is this package's folder."""

import os
import signal
import sys


def main() -> None:
    # Python ignores these, and the program that `putlane run` starts would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin", "putlane")
    os.execv(program, [program, *sys.argv[1:]])
