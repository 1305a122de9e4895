"""An out-of-memory report as text. It needs no torch."""

from collections.abc import Iterator
from typing import Any

from ..._text import printable, size_or_na, table

_KINDS = {
    "weights": "weights",
    "optimizer_state": "optimizer state",
    "activations": "activations",
    "other_tensors": "other tensors",
    "cache": "torch's cache",
    "context": "context and libraries",
}


def word(report: dict[str, Any]) -> str:
    return "\n".join(_lines(report))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    samples, module, request = report["samples"], report["module"], report["requested_bytes"]
    yield (
        f"Out of memory on {report['device']} in the {report['phase']}"
        + (f" of {samples} sample{'s' * (samples > 1)}" if samples else "")
        + (f", in module {module}" if module else "")
        + (f", at a request for {size_or_na(request)}." if request else ".")
    )
    if report["batch"]:
        yield "Batch:"
        rows = [[one["name"], str(tuple(one["shape"])), one["dtype"]] for one in report["batch"]]
        yield from table(rows, "<<<")

    kinds = report["bytes_by_kind"]
    whole = {kind: size_or_na(size) for kind, size in report["model_bytes"].items()}
    rows = [[_KINDS.get(it, it), size_or_na(size), whole.get(it, "")] for it, size in kinds.items()]
    rows.append(["in all", size_or_na(sum(kinds.values())), ""])
    for label, key in ("of that, spilled", "spill_bytes"), ("budget", "budget_bytes"):
        if report[key]:
            rows.append([label, size_or_na(report[key]), ""])
    yield "Memory by kind:"
    yield from table([["", "on the device", "whole model" * bool(whole)], *rows], "<>>")

    if report["modules"]:
        rows = [
            [one["name"], size_or_na(one["lasting_bytes"]), size_or_na(one["activation_bytes"])]
            for one in report["modules"]
        ]
        yield "Heaviest modules:"
        yield from table([["", "weights, gradients, state", "activations"], *rows], "<>>")

    neighbours = report["neighbours"]
    if neighbours == [] and not report["neighbour_bytes"]:
        yield "Neighbours: none."
    else:
        yield f"Neighbours hold {size_or_na(report['neighbour_bytes'])}{':' if neighbours else '.'}"
        rows = [
            [
                f"pid {one['pid']}",
                printable(one["user"] or "N/A"),
                size_or_na(one["used_bytes"]),
                printable(one["name"] or "N/A"),
            ]
            for one in neighbours or []
        ]
        yield from table(rows, "<<><")
    if report["advice"]:
        yield f"To make it fit: {report['advice']}"
