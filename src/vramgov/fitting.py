"""Savings for a program that knows nothing of vramgov."""

import atexit

from . import _core
from ._fit.session import Session
from ._savings.host_budget import Folder, read_host_budget
from .policy import Size, check_budget

_current: list["Fit"] = []


class Fit:
    """What `fit` returns. As a context manager, it closes at the end of the block."""

    def __init__(self, session: Session) -> None:
        self._session = session
        atexit.register(session.finish)

    def close(self) -> None:
        """Reports, lifts the budget, and puts every weight back on its device."""
        if self in _current:
            self._forget()
            self._session.finish()
            self._session.close()

    def _forget(self) -> None:
        _current.remove(self)
        atexit.unregister(self._session.finish)

    def __enter__(self) -> "Fit":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<vramgov.Fit, {'on' if self in _current else 'closed'}>"


def fit(
    budget: Size | None = None,
    *,
    host_budget: Size | None = None,
    spill_dir: Folder | None = None,
    device: str | None = None,
) -> Fit:
    """Gives every model of this process what `wrap` gives, as `vramgov run --fit` does.

    Without a budget it follows what is free. Calling it again changes the budgets. See docs/fit.md.
    """
    check_budget(budget)
    host = read_host_budget(host_budget, spill_dir)
    device_type = "" if device is None else "cuda" if _core.choose_devices(device).cards else "cpu"
    for earlier in [*_current]:
        earlier._forget()
        earlier._session.hand_over()
    _current.append(Fit(Session(budget, host, device_type)))
    return _current[-1]
