"""From a request to an ending: the runner that clients talk to, and the dispatcher that does the work."""

from agentpool.runs.runner import Runner
from agentpool.runs.sessions import SessionRelatives, SessionService, SessionTotals
from agentpool.runs.transitions import Answered

__all__ = ["Answered", "Runner", "SessionRelatives", "SessionService", "SessionTotals"]
