"""The workers that the router knows: it introduces them to each other, and picks among them."""

from dataclasses import dataclass

from splitflash.config.schema import Config, RoleName
from splitflash.messages import AddPeer, Job, RemovePeer
from splitflash.router.dispatch.link import Link
from splitflash.router.dispatch.routing import Candidate, Routing


@dataclass(frozen=True)
class Route:
    owner: Link  # it is sent the job, and sends the tokens
    prefill: Link | None  # the owner fetches the prompt's pages from it

    @property
    def computer(self) -> Link:
        return self.prefill or self.owner


class Roster:
    def __init__(self, config: Config) -> None:
        self._local_below = config.router.local_prefill_below
        self.loads: dict[Link, Candidate] = {}
        self._routing = {
            role: Routing(config.router.policy, config.role(role).kv_cache.page_size)
            for role in config.roles
        }

    def add(self, link: Link) -> None:
        for other in self.loads:
            source, reader = (link, other) if link.role == "prefill" else (other, link)
            if source.role != reader.role and source.address.peer_metadata:
                reader.send(AddPeer(source.address.peer_metadata, source.address.endpoint))
        self.loads[link] = self._routing[link.role].add(link.status.pages_total)

    def remove(self, link: Link) -> None:
        self._routing[link.role].remove(self.loads.pop(link))
        for other in self.loads:
            if other.role != link.role:
                other.send(RemovePeer(link.name))

    def ready(self, role: RoleName) -> list[Link]:
        return [link for link in self.loads if link.role == role and link.ready]

    def route(self, job: Job, *, local: bool = False) -> Route | None:
        """None if no worker can take the job now."""
        short = len(job.prompt_token_ids) < self._local_below
        sources = [] if local or short or job.output_token_ids else self.ready("prefill")
        if sources and job.max_tokens == 1:  # nothing is left to decode, so no page need travel
            return Route(self._choose(sources, job, computes=True), None)
        if not (readers := self.ready("decode")):
            return None
        owner = self._choose(readers, job, computes=not sources)
        sources = [link for link in sources if link.name not in owner.status.unreachable]
        return Route(owner, self._choose(sources, job, computes=True) if sources else None)

    def _choose(self, links: list[Link], job: Job, *, computes: bool) -> Link:
        by_load = {self.loads[link]: link for link in links}
        routing = self._routing[links[0].role]
        return by_load[
            routing.choose(list(by_load), job.prompt_token_ids, job.cache_salt, computes=computes)
        ]
