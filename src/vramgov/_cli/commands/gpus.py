"""`vramgov gpus`"""

import argparse
import json

from ..._core import find_gpu, format_size, known_gpus
from ..._estimate.result import gpu_fields
from ..._text import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("card", nargs="*", help="show only the card that this name means")
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")


def run(options: argparse.Namespace) -> int:
    gpus = [find_gpu(" ".join(options.card))] if options.card else known_gpus()
    if options.json:
        print(json.dumps([gpu_fields(one) for one in gpus], indent=2))
        return 0
    rows = [
        [
            one.name,
            one.generation,
            "" if one.approximate else f"{one.major}.{one.minor}",
            f"{one.memory_bytes / 2**30:g} GB",
            format_size(one.usable_bytes),
            format_size(one.context_bytes),
            "approximate" if one.approximate else "" if one.usable_sourced else "usable is derived",
        ]
        for one in gpus
    ]
    heading = ["card", "generation", "capability", "memory", "usable", "context", ""]
    print("\n".join(table([heading, *rows], "<<>>>><")))
    return 0
