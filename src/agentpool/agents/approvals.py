"""Applies the tool policy to a turn's calls, and asks for the approvals that a call needs, one after another."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import Tool, ToolDefinition, ToolDenied

from agentpool.ids import stable_id
from agentpool.interrupts import Answer
from agentpool.manifest.approvals import ApprovalRules
from agentpool.messages import FileChange, ToolCall, as_text
from agentpool.nodes.node import Turn
from agentpool.tools.arguments import conform, plain_arguments
from agentpool.tools.policy import Allow, Ask, Deny, ToolRule, Verdict, decide, rule_for_agent

_EDITED_TOO_LATE = (
    "The call did not run: its arguments were changed after its first approval. Call again with {arguments} to ask."
)

Permission = bool | ToolDenied | None
"""True if a call may run, its denial if it may not, and None while it waits for an approval."""


@dataclass(frozen=True, slots=True)
class _AnsweredApproval:
    """One of a call's approvals, with what the journal says of its question."""

    answer: Answer
    question: dict[str, Any] | None
    """The `role` that it needed, whether the tool `raised` it, and a digest of the arguments `shown`.

    None in a run that release 0.1.0 paused.
    """

    @property
    def is_edit(self) -> bool:
        if not self.answer.approved or self.answer.arguments is None:
            return False
        return self.question is None or _digest(self.answer.arguments) != self.question["shown"]

    @property
    def was_raised(self) -> bool:
        return bool(self.question and self.question["raised"])


class CallApprovals:
    """The verdicts and approvals of one turn's tool calls.

    An approval counts only for the arguments that its approver saw or wrote. So after an edit the call is judged again,
    without the approvals that came before the edit.
    """

    def __init__(self, turn: Turn, tools: Sequence[Tool[Any]], agent_rules: Sequence[ApprovalRules]) -> None:
        self.previews: dict[str, tuple[FileChange, ...]] = {}
        """The file changes that each call's approval shows, by call id."""
        self.notices: dict[str, str] = {}
        """What a tool adds to the reason for a call's approval, by call id."""
        self._turn = turn
        self._tools = tools
        self._agent_rules = agent_rules
        self._arguments: dict[str, dict[str, Any]] = {}  # as the rules see them, by call id

    def reads_arguments(self, tool: ToolDefinition) -> bool:
        return self._rule_of(tool).reads_arguments

    def accept_arguments(self, call: ToolCall, tool: ToolDefinition, validated: dict[str, Any]) -> dict[str, Any]:
        """Keep a call's validated arguments for the rules, and return those to run it with.

        Raises:
            ModelRetry: They break the schema. A server might still read them, and in another way than the rules do.
        """
        function = next((each for each in self._tools if each.name == tool.name), None)
        plain = plain_arguments(validated, function)
        is_typed = function and function.function_schema.parameter_fields
        if is_typed or repr(plain) != repr(validated):  # pydantic has converted them and filled in the defaults
            self._arguments[call.id] = plain
            return validated
        from agentpool.tools.schema_checks import invalid_arguments, schema_violations

        schema = tool.parameters_json_schema
        if violations := schema_violations(conformed := conform(plain, schema), schema):
            raise invalid_arguments(violations)
        # The defaults are not sent. In a request that updates a record, they would overwrite its other fields.
        self._arguments[call.id] = conform(conformed, schema, defaults=True)
        return conformed

    def edited_arguments(self, call: ToolCall) -> dict[str, Any] | None:
        """The arguments that an approver last gave in place of the model's."""
        edits = [each for each in self._answered(call) if each.is_edit]
        return next((each.answer.arguments for each in reversed(edits) if not self._is_too_late(call, each)), None)

    def refusal(self, call: ToolCall) -> str | None:
        """Why a call may not run whatever its rule says: it was rejected, edited too late, or repeats another."""
        if not (answered := self._answered(call)):
            return self._turn.run.why_repeated(call)
        for each in answered:
            if not each.answer.approved:
                return each.answer.refusal
            if self._is_too_late(call, each):
                return _EDITED_TOO_LATE.format(arguments=as_text(each.answer.arguments))
        return None

    def will_ask(self, call: ToolCall, tool: ToolDefinition) -> bool:
        """Whether the call, which is still being validated, is about to ask for an approval."""
        judged = replace(call, arguments=conform(call.arguments, tool.parameters_json_schema, defaults=True))
        return not self.refusal(call) and isinstance(self._decide(judged, tool, self._rule_of(tool)), Ask)

    async def permit(self, call: ToolCall, tool: ToolDefinition, raised: dict[str, Any] | None = None) -> Permission:
        """Judge a call, and ask for the next approval that it needs.

        Args:
            raised: If the tool raised `ApprovalRequired`, the metadata of that.
        """
        turn, rule = self._turn, self._rule_of(tool)
        if refusal := self.refusal(call):
            return ToolDenied(refusal)
        if raised is not None:
            rule = rule.after_raise(call.name, raised)
        if is_gated := rule.asks or rule.reads_arguments:
            await turn.run.refresh_grants()
        verdict = self._decide(replace(call, arguments=self._arguments.get(call.id, call.arguments)), tool, rule)
        answered = self._answered(call)
        if isinstance(verdict, Ask) and "approver_role" in (raised or ()) and any(each.was_raised for each in answered):
            # The approver changed the arguments, or the data that the tool chooses a role by has changed.
            role = verdict.approver_role
            verdict = Deny(f"The call did not run: it now needs an approval by the role {role}. Call again to ask.")
        if is_gated or not isinstance(verdict, Allow):
            verdict = turn.record_verdict(call.id, call, verdict)
        if isinstance(verdict, Ask):
            key = _approval_key(call, len(answered))
            question = {"role": verdict.approver_role, "raised": raised is not None, "shown": _digest(call.arguments)}
            turn.remember(f"{key}.approval", question)
            message, preview = f"{turn.node.name} wants to run {call.name}.", self.previews.get(call.id, ())
            verdict = replace(
                verdict, reason=" ".join(filter(None, [verdict.reason, self.notices.get(call.id)])) or None
            )
            turn.request_approval(key, message, call, verdict, preview=preview, parameters=tool.parameters_json_schema)
            return None
        return True if isinstance(verdict, Allow) else ToolDenied(verdict.reason)

    def _rule_of(self, tool: ToolDefinition) -> ToolRule:
        return rule_for_agent(tool, self._agent_rules)

    def _decide(self, call: ToolCall, tool: ToolDefinition, rule: ToolRule) -> Verdict:
        roles: list[str | None] = []
        for each in self._answered(call):
            role = each.question["role"] if each.question else ToolRule.of(tool).approver_role
            roles = [role] if each.is_edit else [*roles, role]
        run, agent = self._turn.run, self._turn.node.name
        return decide(rule, call, run.caller, agent=agent, grants=run.session.grants, approved_by=roles)

    def _answered(self, call: ToolCall) -> list[_AnsweredApproval]:
        """The call's approvals that have been answered, in order."""
        found: list[_AnsweredApproval] = []
        for key in (_approval_key(call, number) for number in itertools.count()):
            if (answer := self._turn.answer(key)) is None:
                break
            found.append(_AnsweredApproval(answer, self._turn.recall(f"{key}.approval")))
        return found

    def _is_too_late(self, call: ToolCall, approval: _AnsweredApproval) -> bool:
        """Whether the approval edits a call that had already started under an earlier approval."""
        return approval.is_edit and approval.was_raised and approval.answer is not self._turn.answer(call.id)


def _approval_key(call: ToolCall, number: int) -> str:
    return f"{call.id}.{number}" if number else call.id


def _digest(arguments: dict[str, Any]) -> str:
    return stable_id(json.dumps(arguments, sort_keys=True))
