"""Turns torch's expandable segments on while a governor or a wrapped model needs them."""

import weakref

from .. import _core, _torch
from .device import Memory

_holders: set[object] = set()  # the setting is the process's


class ExpandableSegments:
    """A fixed segment stays reserved while any tensor lies in it, so tensors that come and go can
    leave gigabytes unusable. A choice in the user's own allocator settings is left as it is."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        native = memory.native
        self._card = native if isinstance(native, _core.CudaMemory) and memory.exact else None
        self._is_users_choice: bool | None = None
        self._release: weakref.finalize[..., ExpandableSegments] | None = None

    def may_turn_on(self, needs_spill: bool) -> bool:
        """With `needs_spill`, not where the driver could then spill no longer."""
        if self._card is None or self._release:
            return False
        if self._is_users_choice is None:
            is_on = not _holders and _torch.uses_expandable_segments()
            self._is_users_choice = is_on or _torch.user_chose_segments()
        return not self._is_users_choice and self._card.suits_expandable_segments(needs_spill)

    def turn_on(self, needs_spill: bool = False) -> None:
        """If it may, until `close`, or until this is collected."""
        if self.may_turn_on(needs_spill):
            _holders.add(holder := object())
            self._release = weakref.finalize(self, _release, holder)
            self._release.atexit = False
            _torch.set_expandable_segments(True)
            self.drop_fixed()

    def drop_fixed(self) -> None:
        """Older tensors leave their segments empty, and one small tensor would pin each."""
        if self._release:
            self._memory.release_cache()

    def close(self) -> None:
        if self._release:
            self._release()
            self._release = None


def _release(holder: object) -> None:
    _holders.remove(holder)
    if not _holders and not _torch.user_chose_segments():
        _torch.set_expandable_segments(False)
