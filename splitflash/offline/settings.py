"""This module fits the server's settings to one worker that runs in the caller's process."""

import logging

from splitflash.config.load import override
from splitflash.config.schema import Config
from splitflash.errors import SetupError

log = logging.getLogger(__name__)

# These settings change no answer, so a server's config file can be used without removing them.
_SERVER_ONLY_SETTINGS = ("host", "port", "api_key", "admin_key", "allowed_origins")
_SERVER_ONLY_SECTIONS = ("router", "cluster", "transfer")


def single_worker_config(config: Config) -> Config:
    """Return the config of one aggregated worker. Refuse any setting that needs more than that."""
    if setting := _setting_that_needs_a_cluster(config):
        raise SetupError(
            f"{setting} cannot apply here: `LLM` and `run-batch` run one worker, in their own "
            "process. Remove it, or start `splitflash serve` and use `run-batch --url`."
        )
    if ignored := _server_only_settings(config):
        log.warning("There is no server, so these have no effect: %s.", ", ".join(ignored))
    return override(config, {"prefill.replicas": 0})


def _setting_that_needs_a_cluster(config: Config) -> str | None:
    if config.decode.tensor_parallel > 1:
        return f"decode.tensor_parallel={config.decode.tensor_parallel}"
    if config.decode.replicas != 1:
        return f"decode.replicas={config.decode.replicas}"
    if config.decode.resources:
        return "decode.resources"
    if config.cluster.ray_address:
        return "cluster.ray_address"
    # The default of one prefill worker is the server's. Only what the user has set counts here.
    prefill_keys = config.prefill.model_fields_set
    if config.prefill.tensor_parallel == 1:  # vLLM's `tensor_parallel_size=1` sets both roles.
        prefill_keys = prefill_keys - {"tensor_parallel"}
    if config.prefill.replicas and prefill_keys:
        return f"prefill.{min(prefill_keys)}"
    return None


def _server_only_settings(config: Config) -> list[str]:
    given = config.model_dump(exclude_unset=True)
    paths = [name for name in _SERVER_ONLY_SETTINGS if name in given]
    for section in _SERVER_ONLY_SECTIONS:
        paths += [f"{section}.{key}" for key in given.get(section, {})]
    return [path for path in paths if path != "router.tool_format"]
