"""Gives every splitflash process the same log format."""

import logging


def configure_logging() -> None:
    """Send the package's log, from INFO up, to standard error. A second call changes nothing."""
    logger = logging.getLogger("splitflash")
    if logger.handlers:
        return
    handler = logging.StreamHandler()
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    handler.setFormatter(formatter)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
