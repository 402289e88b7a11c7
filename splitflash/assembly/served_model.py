"""This module gathers what the router needs to know of the model, for a server or for `LLM`."""

import hashlib
from typing import Any

from pydantic import ValidationError

from splitflash.assembly.deployment import Deployment
from splitflash.assembly.lookups import LOOKUP_METHOD
from splitflash.assembly.models import Models
from splitflash.config.schema import Config, RoleName
from splitflash.engine.spec import EngineSpec
from splitflash.errors import SetupError
from splitflash.router.dispatch.profile import WorkerProfile
from splitflash.router.protocol.requests import SamplingFields
from splitflash.router.text.served_model import DrafterName, ServedModel


def served_model(config: Config, models: Models, deployment: Deployment) -> ServedModel:
    """Describe the model. Raise `SetupError` if its tokenizer or generation config is unusable."""
    settings = config.default_sampling
    from_checkpoint = models.target.generation_config if settings.from_checkpoint else {}
    overrides = settings.model_dump(exclude={"from_checkpoint"}, exclude_none=True)
    generation_config = from_checkpoint | overrides
    return ServedModel(
        name=config.served_model_name or config.model,
        tokenizer=models.tokenizer,
        vocabulary=models.vocabulary,
        default_sampling=_default_sampling(generation_config, overrides),
        default_max_tokens=generation_config.get("max_new_tokens"),
        max_prompt_tokens=deployment.max_prompt,
        max_model_len=deployment.max_length,
        verification=config.role("decode").speculative.verification,
        root=config.model,
        drafter=_drafter_name(deployment.engines["decode"]),
    )


def worker_profile(
    config: Config, deployment: Deployment, role: RoleName, generation: int, fingerprint: str
) -> WorkerProfile:
    """Describe a role's workers, which have loaded the target's tensors of this fingerprint."""
    spec = deployment.engines[role]
    # The same tensors are another model under another RoPE, or at another precision.
    maths = (
        fingerprint,
        spec.model.architecture,
        spec.model.tie_word_embeddings,
        spec.dtype,
        spec.quantization,
        config.kernels.fp8_activations,
        config.kernels.int8_activations,
    )
    return WorkerProfile(
        generation=generation,
        weights=hashlib.sha256(repr(maths).encode()).hexdigest()[:16],
        max_tokens=deployment.max_length if role == "decode" else deployment.max_prompt,
        page_size=config.role(role).kv_cache.page_size,
        max_running=spec.limits.max_running,
    )


def _drafter_name(decode: EngineSpec) -> DrafterName | None:
    if decode.drafter:
        return DrafterName(decode.drafter.methods[0], decode.drafter.checkpoint.name)
    if decode.limits.max_lookup_tokens:
        return DrafterName(LOOKUP_METHOD, model=None)
    return None


def _default_sampling(
    generation_config: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Check the model's sampling defaults as if a request had given them."""
    try:
        return SamplingFields.model_validate(generation_config).model_dump()
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = error["loc"][0]
        source = "default_sampling" if key in overrides else "generation_config.json"
        raise SetupError(f"{source}: {key}: {error['msg']}") from None
