"""The environment that torchrun gives its first rank."""

WORLD_SIZE = "VRAMGOV_ESTIMATE_RANKS"


def environ(hosts: int, ranks_on_each: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0"),
        **dict.fromkeys((WORLD_SIZE, "WORLD_SIZE", "ROLE_WORLD_SIZE"), str(hosts * ranks_on_each)),
        "LOCAL_WORLD_SIZE": str(ranks_on_each),
        "GROUP_WORLD_SIZE": str(hosts),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
    }
