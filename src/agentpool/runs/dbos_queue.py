"""The DBOS queue through which replicas share out runs. DBOS is one for each process, and only this module knows it."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection
from datetime import datetime

from dbos import DBOS, DBOSClient, DBOSConfig, EnqueueOptions, WorkflowSerializationFormat
from sqlalchemy import URL, Connection

from agentpool.store.postgres.connections import IDLE_TIMEOUT

NAME = "agentpool"
SCHEMA = "agentpool_dbos"
WORKFLOW = "agentpool.take"
VERSION = "1"
"""Work is tied to it. It changes only with the workflow's arguments, so that releases can take each other's runs."""
AT_ONCE = 8
PER_PRUNE = 1000

_taker: Callable[[str], None] | None = None


@DBOS.workflow(name=WORKFLOW, max_recovery_attempts=5, serialization_type=WorkflowSerializationFormat.PORTABLE)
def _take(run_id: str) -> None:
    # Not async, or DBOS would replace the event loop's executor. Not a step, since repeating it is harmless.
    if _taker is not None:
        _taker(run_id)


def is_in_use() -> bool:
    return _taker is not None


class RunQueue:
    """Each entry has one replica call `taker` with a run's id. Except for `put` and `wake`, the methods block."""

    def __init__(self, url: URL, process_id: str, taker: Callable[[str], None]) -> None:
        global _taker
        _taker = taker
        self._url = url.render_as_string(hide_password=False)
        self._process_id = process_id
        self._client = DBOSClient(
            system_database_url=self._url,
            dbos_system_schema=SCHEMA,
            application_name=NAME,
            system_database_pool_size=1,
            retry_connection_errors=False,
            lazy=True,
        )

    def listen(self) -> None:
        config: DBOSConfig = {
            "name": NAME,
            "system_database_url": self._url,
            "dbos_system_schema": SCHEMA,
            "executor_id": self._process_id,
            "application_version": VERSION,
            "sys_db_pool_size": 3,
            "sys_db_idle_transaction_timeout_sec": IDLE_TIMEOUT,
            "use_listen_notify": False,
            "enable_otlp": False,
            "log_level": "ERROR",  # it warns every second while the database is away
        }
        DBOS(config=config)
        DBOS.launch()
        DBOS.register_queue(NAME, worker_concurrency=AT_ONCE)

    def close(self) -> None:
        """Take no more entries. `put` still works."""
        global _taker
        DBOS.destroy()
        self._client.destroy()
        _taker = None

    def put(self, connection: Connection, run_id: str) -> None:
        """Inside the caller's transaction."""
        options: EnqueueOptions = {
            "queue_name": NAME,
            "workflow_name": WORKFLOW,
            "workflow_id": f"{run_id}.{uuid.uuid4().hex}",
            "app_version": VERSION,
            "serialization_type": WorkflowSerializationFormat.PORTABLE,
        }
        self._client.enqueue_in_transaction(connection, options, run_id)

    def wake(self) -> None:
        DBOS.wake_queue(NAME)

    def under_way(self, living: Collection[str]) -> set[str]:
        """The runs that have an entry. Those that a dead replica was taking go back into the queue."""
        found = self._client.list_workflows(status=["ENQUEUED", "PENDING"], load_input=False, load_output=False)
        if dead := {w.executor_id for w in found if w.status == "PENDING" and w.executor_id} - {*living}:
            DBOS.recover_workflows(sorted(dead))
        return {workflow.workflow_id.partition(".")[0] for workflow in found}

    def prune(self, before: datetime) -> None:
        over = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
        while found := self._client.list_workflows(
            status=over, end_time=before.isoformat(), limit=PER_PRUNE, load_input=False, load_output=False
        ):
            self._client.delete_workflows([workflow.workflow_id for workflow in found])
