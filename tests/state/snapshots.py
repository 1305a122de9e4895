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


def watched(function, tracker=None, runs_backward=False):
    """Calls it under a guard that tolerates no irreversible effect."""
    snapshot = (tracker or new_tracker()).snapshot([function])
    with snapshot.guard(abort, watch_tensors=True):
        loss = function()
    if runs_backward:
        with snapshot.guard(abort, watch_tensors=True):
            # The guard takes `backward` for an effect, unless vramgov calls it.
            torch.autograd._engine_run_backward(
                (loss,), (torch.ones_like(loss),), False, False, (), True, True
            )
    return snapshot
