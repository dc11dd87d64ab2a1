"""Looking into runs and steering them, on the journal: checkpoints, edits, re-runs and timelines."""

from agentpool.debugger.controls import Debugger
from agentpool.debugger.history import Checkpoint
from agentpool.debugger.timeline import Span

__all__ = ["Checkpoint", "Debugger", "Span"]
