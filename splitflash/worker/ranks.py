"""A worker of several ranks. The first has the scheduler and the sockets, and the others follow.

They are on one host, and talk in msgpack over Unix sockets, so each sees another's death at once.
"""

import itertools
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import msgspec

from splitflash.engine.plan import StepPlan
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.tiers.store import PageStore, StartTask, TaskResult, TierTask
from splitflash.messages import AgentMetadata, PeerMetadata, Record, Tagged
from splitflash.transfer.transport import JointRead, PageRead, Read, TransferError, Transport

_READ_POLL_S = 0.001
_IDLE_POLL_S = 1.0


# The leader sends these commands. Those that have a `task_id` are answered with `_TaskDone`.


class _RunStep(Tagged, frozen=True):
    plan: StepPlan


class _ReadPages(Tagged, frozen=True):
    task_id: int
    incarnation: str
    peer: PeerMetadata | None  # only the first time, since it is large
    page_reads: list[PageRead]


class _StagePages(Tagged, frozen=True):
    task_id: int
    group: str
    page_ids: list[int]


class _RemovePeer(Tagged, frozen=True):
    incarnation: str


class _RunTierTask(Tagged, frozen=True):
    task_id: int
    task: TierTask


_Command = _RunStep | _ReadPages | _StagePages | _RemovePeer | _RunTierTask
_command_decoder: "msgspec.msgpack.Decoder[_Command]" = msgspec.msgpack.Decoder(_Command)


# A follower sends these.


class _FollowerReady(Record, frozen=True):
    agents: list[AgentMetadata]
    needs_staging: bool


class _TaskDone(Record, frozen=True):
    task_id: int
    error: str = ""
    tier_result: TaskResult | None = None


@dataclass
class _Task:
    """Tracks a command that every follower has to answer. It is a `Read`."""

    leader: "LeaderRank"
    num_unanswered: int
    errors: list[str] = field(default_factory=list)

    def done(self) -> bool:
        self.leader.poll()
        if self.num_unanswered:
            return False
        if self.errors:
            raise TransferError(self.errors[0])
        return True


class _JointTierTask:
    """Adds up the ranks' results of a tier's task. The leader's own comes on another thread."""

    def __init__(self, num_ranks: int) -> None:
        self.future: Future[TaskResult] = Future()
        self._result = TaskResult()
        self._num_unanswered = num_ranks
        self._lock = threading.Lock()

    def add(self, result: TaskResult) -> None:
        with self._lock:
            self._result.add(result)
            self._num_unanswered -= 1
            if self._num_unanswered == 0:
                self.future.set_result(self._result)

    def add_own(self, ended: Future[TaskResult]) -> None:
        if error := ended.exception():
            self.future.set_exception(error)
        else:
            self.add(ended.result())


class LeaderRank:
    """Commands the followers. It is also the whole worker's `Transport`, if that has one."""

    def __init__(
        self, connections: list[Connection], transport: Transport | None, timeout_s: float
    ) -> None:
        """`connections` are in order of rank, and `transport` is this rank's own."""
        self.connections = connections
        self._transport = transport
        self._timeout_s = timeout_s
        self._tasks: dict[int, _Task] = {}
        self._tier_tasks: dict[tuple[int, int], _JointTierTask] = {}  # by rank and task id
        self._task_ids = itertools.count()
        self._known_incarnations: set[str] = set()  # of the peers that the followers know

        self.agents = list(transport.agents) if transport else []
        self.needs_staging = transport.needs_staging if transport else False
        for connection in connections:
            follower = msgspec.msgpack.decode(connection.recv_bytes(), type=_FollowerReady)
            self.agents += follower.agents
            self.needs_staging |= follower.needs_staging

    def broadcast_plan(self, plan: StepPlan) -> None:
        self._broadcast(_RunStep(plan))

    def start_tier_task(self, start_own: StartTask, task: TierTask) -> Future[TaskResult]:
        """Have every rank move its own heads of the task's pages."""
        joint = _JointTierTask(num_ranks=1 + len(self.connections))
        task_id = next(self._task_ids)
        for rank in range(1, 1 + len(self.connections)):
            self._tier_tasks[rank, task_id] = joint
        self._broadcast(_RunTierTask(task_id, task))
        start_own(task).add_done_callback(joint.add_own)
        return joint.future

    def poll(self) -> None:
        """Take the followers' answers, without waiting. It raises if a follower is gone."""
        for rank, connection in enumerate(self.connections, start=1):
            while connection.poll():
                try:
                    answer = msgspec.msgpack.decode(connection.recv_bytes(), type=_TaskDone)
                except (EOFError, OSError):
                    raise RuntimeError(f"rank {rank} is gone") from None
                if answer.tier_result:
                    self._tier_tasks.pop((rank, answer.task_id)).add(answer.tier_result)
                    continue
                task = self._tasks[answer.task_id]
                task.num_unanswered -= 1
                if answer.error:
                    task.errors.append(f"rank {rank}: {answer.error}")
                if task.num_unanswered == 0:
                    del self._tasks[answer.task_id]

    def read(self, peer: PeerMetadata, page_reads: list[PageRead]) -> Read:
        transport = self._transport
        assert transport
        is_known = peer.incarnation in self._known_incarnations
        self._known_incarnations.add(peer.incarnation)
        command = _ReadPages(
            task_id=next(self._task_ids),
            incarnation=peer.incarnation,
            peer=None if is_known else peer,
            page_reads=page_reads,
        )
        return JointRead(
            [lambda: self._start_task(command), lambda: transport.read(peer, page_reads)]
        )

    def stage_pages(self, group: str, page_ids: list[int]) -> None:
        assert self._transport
        if not self.needs_staging:
            return
        task = self._start_task(_StagePages(next(self._task_ids), group, page_ids))
        self._transport.stage_pages(group, page_ids)
        deadline = time.monotonic() + self._timeout_s
        while not task.done():
            if time.monotonic() > deadline:
                raise RuntimeError("a rank does not stage its pages")
            time.sleep(_READ_POLL_S)

    def remove_peer(self, peer: PeerMetadata) -> None:
        assert self._transport
        self._transport.remove_peer(peer)
        if peer.incarnation in self._known_incarnations:
            self._known_incarnations.remove(peer.incarnation)
            self._broadcast(_RemovePeer(peer.incarnation))

    def _start_task(self, command: _ReadPages | _StagePages) -> _Task:
        task = _Task(self, num_unanswered=len(self.connections))
        self._tasks[command.task_id] = task
        self._broadcast(command)
        return task

    def _broadcast(self, command: _Command) -> None:
        self.poll()  # a follower whose answers are not taken would stop taking commands
        frame = msgspec.msgpack.encode(command)
        for connection in self.connections:
            connection.send_bytes(frame)


class FollowerRank:
    """Runs the leader's plans and reads on its own part of the model.

    It samples too. Its logits are the leader's to the bit, so its request slots keep in step and no
    token has to be broadcast.
    """

    def __init__(
        self,
        connection: Connection,
        runner: ModelRunner,
        transport: Transport | None,
        store: PageStore | None,
    ) -> None:
        self._connection = connection
        self._runner = runner
        self._transport = transport
        self._store = store
        self._step_thread = ThreadPoolExecutor(1, thread_name_prefix="steps")
        self._steps: deque[Future[object]] = deque()
        self._reads: dict[int, Read] = {}  # by task id
        self._tier_tasks: dict[int, Future[TaskResult]] = {}  # by task id
        self._peers: dict[str, PeerMetadata] = {}  # by incarnation
        if transport:
            self._send(_FollowerReady(transport.agents, transport.needs_staging))
        else:
            self._send(_FollowerReady(agents=[], needs_staging=False))

    def run(self) -> None:
        """Run until the leader is gone or a step fails. The connection's closing tells of that."""
        with self._connection:
            while True:
                has_tasks = self._reads or self._tier_tasks
                if self._connection.poll(_READ_POLL_S if has_tasks else _IDLE_POLL_S):
                    try:
                        frame = self._connection.recv_bytes()
                    except (EOFError, OSError):
                        return
                    self._execute(_command_decoder.decode(frame))
                while self._steps and self._steps[0].done():
                    self._steps.popleft().result()  # raises a failed step's error
                self._poll_reads()
                self._poll_tier_tasks()

    def _execute(self, command: _Command) -> None:
        if isinstance(command, _RunStep):
            self._steps.append(self._step_thread.submit(self._runner.run, command.plan))
            return
        if isinstance(command, _RunTierTask):
            assert self._store
            self._tier_tasks[command.task_id] = self._store.start(command.task)
            return
        assert self._transport
        match command:
            case _ReadPages():
                if command.peer:
                    self._peers[command.incarnation] = command.peer
                peer = self._peers[command.incarnation]
                try:
                    self._reads[command.task_id] = self._transport.read(peer, command.page_reads)
                except TransferError as error:
                    self._send(_TaskDone(command.task_id, str(error)))
            case _StagePages():
                self._transport.stage_pages(command.group, command.page_ids)
                self._send(_TaskDone(command.task_id))
            case _RemovePeer():
                self._transport.remove_peer(self._peers.pop(command.incarnation))

    def _poll_reads(self) -> None:
        for task_id, read in list(self._reads.items()):
            error = ""
            try:
                if not read.done():
                    continue
            except TransferError as failure:
                error = str(failure)
            del self._reads[task_id]
            self._send(_TaskDone(task_id, error))

    def _poll_tier_tasks(self) -> None:
        for task_id, future in list(self._tier_tasks.items()):
            if future.done():
                del self._tier_tasks[task_id]
                self._send(_TaskDone(task_id, tier_result=future.result()))

    def _send(self, message: _FollowerReady | _TaskDone) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(message))
