"""What two workers must agree on before any page moves."""

from dataclasses import fields

from splitflash.errors import SetupError
from splitflash.messages import GroupMetadata, PeerMetadata


def common_groups(prefill: PeerMetadata, decode: PeerMetadata) -> list[str]:
    """The groups that travel between two workers. Refuses, by name, anything that differs."""

    def refuse(what: str, theirs: object, ours: object) -> SetupError:
        return SetupError(
            f"{prefill.name} and {decode.name} disagree on {what}: {theirs} against {ours}. "
            "Give both the same."
        )

    if prefill.protocol_version != decode.protocol_version:
        raise refuse("protocol_version", prefill.protocol_version, decode.protocol_version)
    common = [group for group in decode.groups if group in prefill.groups]
    if not common:
        raise SetupError(
            f"{prefill.name} and {decode.name} have no cache group in common: "
            f"{list(prefill.groups)} against {list(decode.groups)}. Give both the same model."
        )
    for group in common:
        for field in fields(GroupMetadata):
            theirs, ours = (
                getattr(peer_metadata.groups[group], field.name)
                for peer_metadata in (prefill, decode)
            )
            if theirs != ours:
                raise refuse(f"the {group}'s {field.name}", theirs, ours)
    return common
