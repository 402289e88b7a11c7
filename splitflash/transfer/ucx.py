"""Tells the user's UCX settings from splitflash's defaults. UCX reads both from the environment."""

import os

# This lists the variables that splitflash has set, so that its child processes know them too.
_DEFAULTED_NAMES = "SPLITFLASH_UCX_DEFAULTS"

GPU_DEFAULTS = {
    # UCX's cache keeps a peer's pool mapped until the reader exits. A lost prefill worker's pool
    # would stay on its card, and leave its replacement no room. Without the cache, a mapping ends
    # with its reads, or at the latest when NIXL unloads the peer.
    "UCX_CUDA_IPC_CACHE": "n",
    # Without NVLink, UCX would not read by CUDA IPC, even within one card, and would take TCP.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
}


def ucx_defaults(**defaults: str) -> dict[str, str]:
    """Return the environment variables that apply each default, unless the user has set it."""
    missing = {name: value for name, value in defaults.items() if name not in os.environ}
    names = {*os.environ.get(_DEFAULTED_NAMES, "").split(), *missing}
    return missing | {_DEFAULTED_NAMES: " ".join(sorted(names))}


def restrict_ucx_ports(first_port: int, last_port: int) -> None:
    """Keep UCX's TCP sockets in `cluster.port_range`, for which the firewall was set up."""
    os.environ.pop("UCX_TCP_PORT_RANGE", None)  # the setting overrules a host's own range
    os.environ.update(ucx_defaults(UCX_TCP_PORT_RANGE=f"{first_port}-{last_port}"))


def users_ucx_settings() -> dict[str, str]:
    defaulted_names = os.environ.get(_DEFAULTED_NAMES, "").split()
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith("UCX_") and name not in defaulted_names
    }


def ucx_advice(otherwise: str = "Check that the workers' hosts can reach each other.") -> str:
    """Return what an operator should look at when UCX fails, or is slow."""
    settings = [f"{name}={value}" for name, value in users_ucx_settings().items()]
    if not settings:
        return otherwise
    return f"Check these settings, or unset them: {', '.join(settings)}."


def tcp_remedy() -> str:
    """Return what an operator can do about GPU memory that travels over TCP."""
    remedy = (
        "On one host, put both workers in one container or pod, on GPUs that have peer access "
        "(`nvidia-smi topo -p2p r`). Between hosts, give them an RDMA card that has GPUDirect. "
        "Otherwise use --topology aggregated."
    )
    return f"{ucx_advice(otherwise='')} {remedy}".lstrip()
