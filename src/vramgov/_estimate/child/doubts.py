"""Reports what a dry run could not know: as notes, or as gaps that leave the verdict open."""

import ctypes

from ..values import Doubt, EstimatedReads

_CHOICES = "the larger of an even choice and one in which nearly all rows choose the same."
_SIZES = {
    Doubt.RANKED: "{} sizes a tensor by a choice that the model makes, such as its routing. The "
    f"figures are a bound: {_CHOICES}",
    Doubt.COMPARED: "{} selects by values that a dry run cannot know. The figures are a bound: "
    "every element passed its test.",
}
_BRANCHES = {
    Doubt.RANKED: f"{{}} reads a choice that the model makes. The figures are {_CHOICES}",
    Doubt.COMPARED: "{} may branch on a threshold that a dry run cannot know. Only one path was "
    "seen: if it ends a loop or skips work, the real job takes more.",
    Doubt.UNKNOWN: "{} may branch on values that a dry run cannot know. Only one path was seen, "
    "and the real job may take more.",
}
# By their bits in vramgov_dryrun_guessed_sizes.
_WORKSPACES = {
    1: "cuDNN sizes an RNN's memory on a real GPU. The figures count the gates and states that its "
    "backward pass needs, and one layer's as a workspace. This is reasoned, not measured.",
    2: "cuDNN sizes the workspace of a CTC loss on a real GPU. The figures count the tables that "
    "the loss needs, and cuDNN may take more.",
    4: "cuFFT sizes its work area on a real GPU. The figures count one complex copy of a "
    "transform's data, or eight for a length with a prime factor above 7. The area may be larger, "
    "up to eight copies, and the plans' own memory is not counted.",
}


def notes_on(reads: EstimatedReads) -> list[str]:
    sizes = [_SIZES[doubt].format(line) for doubt, line in reads.doubts.items() if doubt in _SIZES]
    workspaces = [note for bit, note in _WORKSPACES.items() if _guessed_sizes() & bit]
    branches = [
        _BRANCHES[doubt].format(line)
        for doubt, line in reads.branches.items()
        if doubt is not Doubt.RANKED or doubt not in reads.doubts
    ]
    return sizes + branches + workspaces


def gaps_in(reads: EstimatedReads) -> list[str]:
    gaps = []
    if refusal := take_refusal():
        gaps.append(f"{refusal}, and the job went on without that work.")
    if line := reads.doubts.get(Doubt.UNKNOWN):
        gaps.append(
            f"{line} reads a number that a dry run cannot know, and may size tensors by it."
        )
    return gaps


def take_refusal() -> str:
    """Names the first call that the dry-run GPU has refused since the last time, if any."""
    take = ctypes.CDLL(None).vramgov_dryrun_take_refusal
    take.restype = ctypes.c_char_p
    return (take() or b"").decode()


def _guessed_sizes() -> int:
    return int(ctypes.CDLL(None).vramgov_dryrun_guessed_sizes())
