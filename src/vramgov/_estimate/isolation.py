"""The sandbox's environment variables, and a hint for code that needed the network."""

from collections.abc import Mapping, Sequence

# The network is closed anyway. These let code that uses a tracker go on without it.
_NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_TRACKING_URI": "",
}
_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "USE_HUB_KERNELS": "0",  # transformers fetches them only where there is a GPU
}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
_SIGNS = ("offline", "couldn't connect")


def environ(base: Mapping[str, str], network: bool) -> dict[str, str]:
    return {**_DEFAULTS, **base, **_NO_TRACKERS, **({} if network else _OFFLINE)}


def network_hint(blocked: Sequence[str], words: str) -> str:
    if not blocked and not any(sign in words.lower() for sign in _SIGNS):
        return ""
    tried = f" It tried to reach {', '.join(blocked[:3])}." if blocked else ""
    return f" An estimate has no network.{tried} Download first, or add --allow-network."
