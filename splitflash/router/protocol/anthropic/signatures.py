"""This module writes and reads the signature of a thinking block.

Nothing is signed, since a client may put any words into a prompt anyway. But clients send back only
the blocks that have a signature, and one whose text is omitted has to carry that text.
"""

import base64

PLAIN_SIGNATURE = "splitflash"
_CARRYING_PREFIX = "splitflash:"


def signature_carrying(thinking: str) -> str:
    return _CARRYING_PREFIX + base64.b64encode(thinking.encode()).decode()


def thinking_carried_by(signature: str) -> str:
    """Return the text in a signature. A plain, foreign or damaged one has none."""
    if not signature.startswith(_CARRYING_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRYING_PREFIX)).decode()
    except ValueError:
        return ""
