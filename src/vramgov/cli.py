"""The command line."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from ._core import Error


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vramgov", description="PyTorch training that survives memory pressure."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train beside a process that takes memory, and compare")
    demo.add_argument(
        "--data", type=Path, metavar="FILE", help="UTF-8 text (default: Python's help)"
    )
    demo.add_argument(
        "--device", type=str.lower, choices=["cpu", "cuda"], help="default: a GPU if there is one"
    )
    options = parser.parse_args(arguments)
    try:
        from .demo.text import read_words

        words = read_words(options.data)  # before the seconds that torch takes to load
        from .demo.story import run

        return run(words, options.device)
    except Error as error:
        print(f"vramgov: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print("vramgov", metadata.version("vramgov"))
        parser.exit()
