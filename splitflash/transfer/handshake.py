"""Checks what two workers must agree on before any page moves."""

from dataclasses import fields

from splitflash.errors import SetupError
from splitflash.messages import GroupMetadata, PeerMetadata


def common_groups(prefill: PeerMetadata, decode: PeerMetadata) -> list[str]:
    """Return the cache groups that travel between two workers, or refuse a difference by name."""

    def check_equal(what: str, of_prefill: object, of_decode: object) -> None:
        if of_prefill != of_decode:
            raise SetupError(
                f"{prefill.name} and {decode.name} disagree on {what}: {of_prefill} against "
                f"{of_decode}. Give both the same."
            )

    check_equal("protocol_version", prefill.protocol_version, decode.protocol_version)
    check_equal("the model's cache groups", _target_groups(prefill), _target_groups(decode))
    # Either side may go without a drafter's groups. If both have some, they have to be the same.
    if _draft_groups(prefill) and _draft_groups(decode):
        check_equal("the drafter's cache groups", _draft_groups(prefill), _draft_groups(decode))

    common = [group for group in decode.groups if group in prefill.groups]
    for group in common:
        for field in fields(GroupMetadata):
            of_prefill = getattr(prefill.groups[group], field.name)
            of_decode = getattr(decode.groups[group], field.name)
            check_equal(f"the {group}'s {field.name}", of_prefill, of_decode)
    return common


def _target_groups(peer: PeerMetadata) -> list[str]:
    return sorted(name for name, group in peer.groups.items() if not group.for_drafter)


def _draft_groups(peer: PeerMetadata) -> list[str]:
    return sorted(name for name, group in peer.groups.items() if group.for_drafter)
