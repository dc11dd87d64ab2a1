"""The DBOS queue through which replicas share runs. DBOS is a per-process singleton, and only this module uses it."""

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
"""DBOS ties work to a version. Change it only with the workflow's arguments, so releases can take each other's runs."""
WORKER_CONCURRENCY = 8
PRUNE_BATCH = 1000
CLOSE_TIMEOUT = 4
"""The seconds that entries which are being taken get at shutdown. DBOS logs a traceback for one that ends later."""

_on_offer: Callable[[str], None] | None = None
_taking: list[str] = []


# No limit on attempts: a run counts its own recoveries, and replicas recover one entry many times over.
@DBOS.workflow(name=WORKFLOW, max_recovery_attempts=None, serialization_type=WorkflowSerializationFormat.PORTABLE)
def _take(run_id: str) -> None:
    # Not async, or DBOS would replace the event loop's executor. Not a step, since repeating it is harmless.
    _taking.append(run_id)
    try:
        if _on_offer is not None:
            _on_offer(run_id)
    finally:
        _taking.remove(run_id)


def is_in_use() -> bool:
    return _on_offer is not None


class RunQueue:
    """For each entry, one replica calls `on_offer` with the run's id. All methods but `put` and `wake` block."""

    def __init__(self, url: URL, process_id: str, on_offer: Callable[[str], None]) -> None:
        global _on_offer
        _on_offer = on_offer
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
            "log_level": "ERROR",  # it warns every second while the database is unreachable
        }
        DBOS(config=config)
        DBOS.launch()
        DBOS.register_queue(NAME, worker_concurrency=WORKER_CONCURRENCY)

    def close(self) -> None:
        """Take no more entries. `put` still works."""
        global _on_offer
        DBOS.destroy(workflow_completion_timeout_sec=CLOSE_TIMEOUT if _taking else 0)  # any wait takes a second
        self._client.destroy()
        _on_offer = None

    def put(self, connection: Connection, run_id: str) -> None:
        """Add an entry, inside the caller's transaction."""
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

    def offered_runs(self, living: Collection[str]) -> set[str]:
        """The ids of the runs that have an entry. Entries that a dead replica had taken return to the queue."""
        found = self._client.list_workflows(status=["ENQUEUED", "PENDING"], load_input=False, load_output=False)
        if dead := {w.executor_id for w in found if w.status == "PENDING" and w.executor_id} - {*living}:
            DBOS.recover_workflows(sorted(dead))
        return {workflow.workflow_id.partition(".")[0] for workflow in found}

    def prune(self, before: datetime) -> None:
        finished = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
        while found := self._client.list_workflows(
            status=finished, end_time=before.isoformat(), limit=PRUNE_BATCH, load_input=False, load_output=False
        ):
            self._client.delete_workflows([workflow.workflow_id for workflow in found])
