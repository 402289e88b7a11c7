"""What two workers tell each other before any page moves, and what they must agree on."""

from dataclasses import dataclass, fields

from splitflash.errors import SetupError


@dataclass(frozen=True)
class Group:
    """A cache group as data. Pages mean the same on two workers only if all of this is equal."""

    dtype: str
    page_size: int
    layers: int
    kv_heads: int
    head_dim: int
    window: int | None
    layout: str
    weights: str  # a fingerprint of the tensors
    config: str  # and of the rest that shapes the values, such as RoPE


@dataclass(frozen=True)
class Region:
    """Where a group's pages lie in its worker's memory."""

    address: int
    page_bytes: int
    pages: int
    gpu: int | None


@dataclass(frozen=True)
class Address:
    """What a reader needs to reach a worker's pages."""

    metadata: bytes
    regions: dict[str, Region]


@dataclass(frozen=True)
class Card:
    name: str
    incarnation: str  # new with every start of the process
    protocol_version: int
    groups: dict[str, Group]  # those that may travel
    address: Address


def common_groups(prefill: Card, decode: Card) -> list[str]:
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
        for field in fields(Group):
            theirs, ours = (getattr(card.groups[group], field.name) for card in (prefill, decode))
            if theirs != ours:
                raise refuse(f"the {group}'s {field.name}", theirs, ours)
    return common
