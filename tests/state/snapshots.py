import torch

from support.training import DEVICE
from vramgov._state import StateTracker


class Abort(BaseException):
    pass


def abort(effect):
    raise Abort(effect)


def new_tracker():
    return StateTracker(torch.device(DEVICE))


def snapshot_of(*roots):
    return new_tracker().snapshot(roots)


def watched(function, tracker=None):
    """Calls it under a guard that tolerates no irreversible effect."""
    snapshot = (tracker or new_tracker()).snapshot([function])
    with snapshot.guard(abort, watch_tensors=True):
        function()
    return snapshot
