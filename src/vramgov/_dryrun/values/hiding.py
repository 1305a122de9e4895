"""Keeps our function mode from changing the path that torch's own layers take."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._torch import modes
from ..._torch.patches import Patch


def hide_from_fast_paths(mode: TorchFunctionMode) -> None:
    """Under any mode, attention layers give up a fused path that takes far more memory.

    They look the check up in `torch.overrides` each time, whereas the functions that hand over to
    a mode have imported it already.
    """
    check = torch.overrides.has_torch_function

    def check_without_ours(args: Any) -> bool:
        if modes.function_modes() != [mode]:
            return check(args)
        mode.__exit__(None, None, None)
        try:
            return check(args)
        finally:
            mode.__enter__()

    Patch(torch.overrides, "has_torch_function", lambda _: check_without_ours).install()
    modes.script_as(check_without_ours, "aten::has_torch_function")
