"""Applies an update's settings to those of a running server, and refuses what cannot change."""

from operator import attrgetter

from splitflash.config.load import given_settings, load_config, setting_paths
from splitflash.config.schema import Config, Settings
from splitflash.errors import SetupError

# The router has read these once, or they name the Ray cluster and the device that it has chosen.
_FIXED_PATHS = {
    "host",
    "port",
    "served_model_name",
    "api_key",
    "admin_key",
    "allowed_origins",
    "chat_template_kwargs",
    "device",
    "cluster.ray_address",
    "cluster.stall_timeout_s",
    "cluster.failover_timeout_s",
    "cluster.drain_timeout_s",
    *(path for path in setting_paths() if path.startswith("router.")),
}
_REPLICA_PATHS = {"prefill.replicas", "decode.replicas"}
_ROLE_PREFIXES = ("prefill.", "decode.")
DRAFTER_PATHS = ("speculative.model", "speculative.method", "speculative.revision")


def apply_changes(running: Config, changes: Settings, in_effect: Settings) -> Config:
    """Return the running config with these changes. What they leave out keeps its value.

    A setting that cannot change may still be repeated, so that a server's config file can be
    given again. It may have its value in `running`, or the one that it has come to have, which
    `in_effect` gives: a device for `auto`, or the replicas after a `scale`.
    """
    requested = load_config(flags=changes)
    changes = given_settings(requested)
    _refuse_fixed_settings(running, requested, in_effect)

    kept = given_settings(running)
    for path in _paths_of_replaced_checkpoints(kept, changes):
        kept.pop(path, None)
    for path in _paths_of_replaced_resources(kept, changes):
        del kept[path]
    unchanging = _FIXED_PATHS | _REPLICA_PATHS
    changes = {path: value for path, value in changes.items() if _setting(path) not in unchanging}
    return load_config(flags=kept | changes)


def overruling_paths(config: Config, changes: Settings) -> list[str]:
    """Return the roles' own settings that an update has kept, and that hide one of its changes."""
    given = given_settings(config)
    paths = []
    for path, value in changes.items():
        for role in config.roles:
            own_path = f"{role}.{path}"
            if own_path not in changes and given.get(own_path, value) != value:
                paths.append(own_path)
    return paths


def _refuse_fixed_settings(running: Config, requested: Config, in_effect: Settings) -> None:
    changed = set()
    for path in map(_setting, given_settings(requested)):
        if path in _FIXED_PATHS | _REPLICA_PATHS:
            value_in = attrgetter(path)
            running_value = value_in(running)
            if value_in(requested) not in (running_value, in_effect.get(path, running_value)):
                changed.add(path)
    # No message has a value, since it may be a key.
    refusals = []
    if fixed := sorted(changed & _FIXED_PATHS):
        refusals.append(f"an update cannot change {', '.join(fixed)}. That takes a restart.")
    if replicas := sorted(changed & _REPLICA_PATHS):
        refusals.append(f"an update cannot change {', '.join(replicas)}. Use `splitflash scale`.")
    if refusals:
        raise SetupError("\n".join(refusals))


def _paths_of_replaced_checkpoints(kept: Settings, changes: Settings) -> list[str]:
    """Return the settings that describe a model or a drafter which the changes replace."""

    def is_changed(path: str) -> bool:
        return path in changes and changes[path] != kept.get(path)

    paths = []
    if is_changed("model"):
        paths.append("revision")
    for prefix in ("", *_ROLE_PREFIXES):
        if is_changed(f"{prefix}speculative.model") or is_changed(f"{prefix}speculative.method"):
            # A role's own drafter would overrule the one that is now given for both.
            for each_prefix in [prefix] if prefix else ("", *_ROLE_PREFIXES):
                paths += [each_prefix + key for key in DRAFTER_PATHS]
    return paths


def _paths_of_replaced_resources(kept: Settings, changes: Settings) -> list[str]:
    """A role's resources change as a whole. Otherwise a worker would need the old ones as well."""
    paths = []
    for role_prefix in _ROLE_PREFIXES:
        prefix = f"{role_prefix}resources."
        if any(path.startswith(prefix) for path in changes):
            paths += [path for path in kept if path.startswith(prefix)]
    return paths


def _setting(path: str) -> str:
    """Return the setting that a path is in. Below this one, the user chooses the keys."""
    return "chat_template_kwargs" if path.startswith("chat_template_kwargs.") else path
