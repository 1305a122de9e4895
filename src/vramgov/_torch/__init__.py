"""Every use of torch's private interface."""

from .allocator import *  # noqa: F403
from .bottom_mode import *  # noqa: F403
from .cuda_graphs import *  # noqa: F403
from .ddp import *  # noqa: F403
from .graph import *  # noqa: F403
from .hollow import *  # noqa: F403
from .layout import *  # noqa: F403
from .loading import *  # noqa: F403
from .lone_rank import *  # noqa: F403
from .making import *  # noqa: F403
from .modes import *  # noqa: F403
from .offloaded import *  # noqa: F403
from .patches import *  # noqa: F403
from .ranks import *  # noqa: F403
from .settings import *  # noqa: F403
from .sharding import *  # noqa: F403
from .state import *  # noqa: F403
from .subclasses import *  # noqa: F403
from .tensors import *  # noqa: F403
from .thread_state import *  # noqa: F403
from .training import *  # noqa: F403
