"""The pipeline's stage for handoffs, in which another node answers in an agent's place.

The last message before a handoff records which node now answers for each agent. So after a fork, an undo or an edit,
the remaining messages still say which node answers.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from agentpool.agents.delegation import handoff_targets
from agentpool.errors import RunError
from agentpool.events import SpeakerChanged
from agentpool.messages import HANDOFFS
from agentpool.nodes.node import AnyNode, Turn, TurnHandler
from agentpool.runs.outcomes import as_reply
from agentpool.store import transcripts
from agentpool.store.journal import Handoff


async def follow_handoffs(proceed: TurnHandler, node: AnyNode, turn: Turn) -> Any:
    """Run the node unless it has handed the session over, and then any node that it has handed it to."""
    if not node.agentpool_handoffs:
        return await proceed(node, turn)
    journal, targets = turn.journal, handoff_targets(turn, node.agentpool_handoffs)
    if is_new := not journal.handed_over:
        speakers = await _speakers(turn)
        if speakers.get(node.name) in targets and not turn.transcript.own_messages:
            journal.handoff = Handoff(speakers[node.name])
        else:
            output = await proceed(node, turn)
            if (requested := journal.handoff) is None:
                return output
            _check_for_loop(turn)
            _record_speakers(turn, {**speakers, node.name: requested.node}, requested.node)
            if as_reply(output).client_calls:  # the target answers once the client has sent their results
                return output
        journal.handed_over = True
    handoff = journal.handoff
    assert handoff is not None
    if handoff.node not in targets:
        raise RunError(
            f"{node.name} no longer hands over to {handoff.node}, so this run cannot go on.", "misconfigured"
        )
    turn.transcript.node = handoff.node
    turn.emit(SpeakerChanged(turn.session_id, handoff.node, node.name, handoff.reason if is_new else None))
    is_back = any(t.node.name == handoff.node and t.transcript is turn.transcript for t in turn.lineage)
    return await turn.pipeline.hand_over(turn, targets[handoff.node], is_back=is_back)


async def _speakers(turn: Turn) -> dict[str, str]:
    """For each agent that has handed the session over, the node that it handed it to."""
    transcript = turn.transcript
    records = (message for message in reversed(transcript.messages) if message.handoffs is not None)
    last = max(records, key=lambda message: message.created_at, default=None)  # a turn that waited is shown later
    if last is None and transcript.start is not None:
        last = await turn.run.host.storage.read(transcripts.last_of_kind, turn.session_id, "handoff")
    return (last and last.handoffs) or {}


def _record_speakers(turn: Turn, speakers: dict[str, str], target: str) -> None:
    speakers.pop(target, None)  # the target answers for itself again, so the entries never form a loop
    last = turn.transcript.own_messages[-1]
    turn.transcript.revise(replace(last, native={**(last.native or {}), HANDOFFS: speakers}))


def _check_for_loop(turn: Turn) -> None:
    """Raises `RunError` if the same handoff has already been made on the way to this turn."""
    made = [(t.node.name, h.node) for t in turn.lineage if (h := t.journal.handoff) and h.reason is not None]
    if made[0] in made[1:]:
        route = " -> ".join([made[-1][0], *(target for _, target in reversed(made))])
        raise RunError(f"The handoffs went round in a loop, and no one answered: {route}.", "limit_exceeded")
