"""What the package's commands share: finding and running the avgfs program, and ending with a message."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

PROGRAM = Path(sys.argv[0]).name
PACKAGE = Path(__file__).resolve().parent
PACKAGED_PROGRAM = PACKAGE / "bin/avgfs"
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
# The endings that make `avgfs export` write one file and not a folder.
FILE_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors", ".nemo")
RECIPE_SUFFIX = ".recipe.json"


class Refusal(Exception):
    """Ends the script with status 1 and this message."""


def say(message: str) -> None:
    print(f"{PROGRAM}: {message}", file=sys.stderr)


def start(main: Callable[[], None]) -> NoReturn:
    try:
        main()
    except subprocess.CalledProcessError as error:
        # avgfs has given its reason.
        sys.exit(error.returncode if error.returncode > 0 else 128 - error.returncode)
    except (Refusal, OSError, UnicodeError) as error:
        say(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0)


def find_avgfs() -> str:
    """$AVGFS, else the program that was installed or built with this package, else the one on PATH."""
    # The package is in a wheel, in src/python of a checkout, or in share/avgfs of a prefix.
    top = PACKAGE.parent.parent.parent
    nearby = [PACKAGED_PROGRAM, top / ("build/avgfs" if PACKAGE.parent.name == "python" else "bin/avgfs")]
    chosen = os.environ.get("AVGFS")
    for candidate in [chosen] if chosen else [*map(str, nearby), "avgfs"]:
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    raise Refusal(f"cannot find {chosen or 'avgfs'}: run make, or set $AVGFS to the program's path")


def run_avgfs(*arguments: str | Path) -> None:
    subprocess.run([find_avgfs(), *arguments], check=True)


def shell_word(word: str) -> str:
    """Bytes that a terminal cannot show could not be pasted, so they are spelled in octal."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\{byte:03o}" for byte in os.fsencode(word)) + "'"


def command_text(*arguments: str | Path) -> str:
    """An avgfs command that the user can paste."""
    program, on_path = find_avgfs(), shutil.which("avgfs")
    same = [program]
    if program == str(PACKAGED_PROGRAM):
        # A wheel's command is a script that starts the program.
        same.append(os.path.join(sysconfig.get_path("scripts"), "avgfs"))
    is_on_path = on_path and os.path.realpath(on_path) in map(os.path.realpath, same)
    words = ["avgfs" if is_on_path else program, *map(str, arguments)]
    return " ".join(map(shell_word, words))
