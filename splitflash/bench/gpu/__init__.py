"""The checks that `make gpu-check` runs, on random weights and without a network.

GPU machines often have no way to install more than torch and triton. So these modules import
little else, and a check that needs more is skipped where that is missing.
"""

REQUIRED_PACKAGES = (
    "torch",
    "triton",
    "huggingface_hub",
    "llguidance",
    "msgspec",
    "numpy",
    "pydantic",
    "safetensors",
)
