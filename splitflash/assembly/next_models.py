"""Finds the models for an update, and refuses those that a running router could not serve."""

from splitflash.assembly.models import Models, find_models
from splitflash.config.changes import DRAFTER_PATHS
from splitflash.config.load import override
from splitflash.config.schema import Config, Settings
from splitflash.errors import SetupError
from splitflash.models.weight_file import open_weight_file


def find_next_models(config: Config, running: Models, changes: Settings) -> Models:
    """Describe the models of an update whose settings are `config`. No weights are fetched."""
    models = find_models(override(config, _running_commits(running, changes)))
    _check_same_tokenizer(models, running)
    return models


def check_weight_files(models: Models) -> None:
    """Read each file's header, so that a missing or cut one is found before any worker is ended."""
    drafters = [drafter.checkpoint for drafter in models.drafters.values()]
    for checkpoint in (models.target.checkpoint, *drafters):
        for path in checkpoint.weight_files():
            if path.suffix == ".safetensors":  # Other formats have no header to read alone.
                open_weight_file(path)


def _running_commits(running: Models, changes: Settings) -> Settings:
    """Pin each checkpoint that the changes do not name, since its branch may have moved on."""
    commits: Settings = {}
    if running.target.checkpoint.commit and not changes.keys() & {"model", "revision"}:
        commits["revision"] = running.target.checkpoint.commit
    if not any(path.endswith(DRAFTER_PATHS) for path in changes):
        for role, drafter in running.drafters.items():
            if drafter.checkpoint.commit:
                commits[f"{role}.speculative.revision"] = drafter.checkpoint.commit
    return commits


def _check_same_tokenizer(models: Models, running: Models) -> None:
    """A request becomes tokens before a worker is chosen, so every worker must read them alike."""
    new, old = models.vocabulary, running.vocabulary
    new_template = models.tokenizer.chat_template.source
    old_template = running.tokenizer.chat_template.source
    differences = {
        "tokenizer": new.tokenizer_json != old.tokenizer_json,
        f"vocab_size ({new.size} against {old.size})": new.size != old.size,
        f"eos_token_id ({list(new.eos_token_ids)} against {list(old.eos_token_ids)})": (
            new.eos_token_ids != old.eos_token_ids
        ),
        "chat template": new_template != old_template,
    }
    if names := [name for name, differs in differences.items() if differs]:
        raise SetupError(
            f"{models.target.checkpoint.name} differs from the running model in its "
            f"{', '.join(names)}. An update cannot change that: it takes a restart."
        )
