"""Downloads the default model, for tests that then run without a network."""

from splitflash.assembly.models import find_models
from splitflash.config.load import load_config

if __name__ == "__main__":
    find_models(load_config()).download()
