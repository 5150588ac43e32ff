"""The `avgfs` command of a wheel, and `python -m avgfs`: becomes the program that lies inside the package."""

import os
import signal
import sys

from ._scripts import PACKAGED_PROGRAM, find_avgfs, start


def main() -> None:
    # Python ignores these, which the command of `avgfs exec` would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # $AVGFS may name this very command.
    program = str(PACKAGED_PROGRAM) if PACKAGED_PROGRAM.exists() else find_avgfs()
    os.execv(program, [program if __name__ == "__main__" else sys.argv[0], *sys.argv[1:]])


def command() -> None:
    start(main)


if __name__ == "__main__":
    command()
