"""Which test stands behind each code block of the manual. A block that is in neither table fails.

A key is a page and a language, for each such block on it, or has numbers too, which count those blocks from 1.
A value is a test's file and the start of its name.
"""

import re
import shlex

import pytest
import typer.main

from agentpool_server.cli import app
from tests.test_docs import PAGES, ROOT, all_blocks, blocks

FILES, REQUESTS = "manual/test_files.py::test_", "manual/test_requests.py::test_"
COMMANDS, EXCHANGES = "manual/test_commands.py::test_", "manual/test_exchanges.py::test_"

RUN = {
    "* yaml": FILES + "a_manifest_builds_and_its_nodes_answer",
    "a2a python 1": "protocols/a2a/test_routes.py::test_the_manuals_example_runs",
    "accounts sh": "accounts/test_commands.py::test_the_manuals_commands_run",
    "acp json 1 2": REQUESTS + "a_clients_settings_start_a_server",
    "agui js 1": "protocols/agui/test_runs.py::test_the_manuals_snippet_works",
    "anthropic python 1": "protocols/anthropic/test_messages.py::test_the_manuals_example_runs",
    "anthropic sh 1": "protocols/anthropic/test_claude_code.py::test_it_runs_its_own_tool",
    "examples python 1": FILES + "the_assistant_takes_a_service_of_your_own",
    "examples sh 2": COMMANDS + "the_assistant_signs_in_and_reads_the_tasks",
    "automation sh 1": REQUESTS + "a_trigger_is_tried_and_listed",
    "stored-agents json 1": REQUESTS + "the_catalogue_lists_what_is_shown",
    "python-agents python 2 3": "class_agents/test_lifecycle.py::test_the_manuals_examples_run",
    "cli sh 1": FILES + "what_init_writes_is_run_and_served",
    "cli text 1": "cli/test_manifests.py::test_the_demo_works_without_a_key",
    "debugger python 1": FILES + "the_node_with_steps_runs",
    "debugger sh 1": REQUESTS + "the_debugger_pauses_edits_continues_and_reruns",
    "deploy sh 1": COMMANDS + "four_workers_serve",
    "deploy sh 2": COMMANDS + "two_replicas_share_an_approval",
    "deploy sh 3": COMMANDS + "a_waiting_approval_moves_to_postgres",
    "evals csv 1": FILES + "the_dataset_loads",
    "evals python 1": "evals/test_example.py::test_the_python_example_runs",
    "evals sh 1 2 3": "evals/test_example.py::test_corrections_become_a_served_version_and_the_test_split_stays_unseen",
    "manifest python 1 2": FILES + "a_folders_models_and_routes_are_served_to_whom_the_function_signs_in",
    "manifest sh 1": FILES + "what_init_writes_is_run_and_served",
    "internals sh 1": COMMANDS + "the_compatibility_files_are_written",
    "knowledge json 1 2": "knowledge/test_daemon.py::test_a_base_is_listed_described_and_searched",
    "knowledge sh 1": "knowledge/test_daemon.py::test_the_manuals_commands_index_and_search",
    "knowledge text 1": "knowledge/test_daemon.py::test_the_manuals_commands_index_and_search",
    "limits sh 1": "spend/test_manual.py::test_the_manuals_budget_is_reported",
    "examples sh 1": COMMANDS + "the_log_monitor_serves_and_investigates",
    "manifest text 1 2": FILES + "mistakes_read_as_shown",
    "mcp json 1": REQUESTS + "a_clients_settings_start_a_server",
    "mcp python 1": "protocols/mcp/test_http.py::test_the_manuals_example_runs",
    "mcp-tools python 1": FILES + "the_small_mcp_server_answers",
    "mcp-tools text 1": EXCHANGES + "an_apis_tool_words_a_mistake_as_shown",
    "middleware python 1": "middleware/test_manual.py::test_the_manuals_middleware_works",
    "observability json 1": REQUESTS + "a_log_line_has_the_fields_that_are_shown",
    "observability sh 1": REQUESTS + "a_run_is_counted_in_the_metrics",
    "observability text 1": REQUESTS + "a_run_is_counted_in_the_metrics",
    "observability text 2": EXCHANGES + "a_teams_trace_is_the_tree_that_is_shown",
    "openai sh 1": REQUESTS + "chat_completions_answers_and_asks",
    "openai text 1": REQUESTS + "chat_completions_answers_and_asks",
    "openai python 1": "protocols/openai/responses/test_manual.py::test_the_manuals_example_runs",
    "opencode js 1": REQUESTS + "opencodes_sdk_gets_an_answer",
    "opencode sh 1": COMMANDS + "opencode_attaches_and_runs",
    "operation sh 1": COMMANDS + "a_hangup_reloads_the_manifest",
    "operation sh 2 3 4": "accounts/test_backup.py::test_the_manuals_recipe_restores_a_waiting_approval",
    "prompts json 1": FILES + "the_file_of_prompts_adds_a_default_and_ends_the_split",
    "prompts sh 1 2": REQUESTS + "a_version_is_chosen_and_its_run_corrected",
    "python python": "test_docs.py::test_the_python_examples_run",
    "python-agents python 1": FILES + "the_function_agent_asks_before_it_refunds",
    "README sh 1": COMMANDS + "the_demo_sets_itself_up_in_a_fresh_clone",  # its other line is this test run
    "external-agents sh 1": REQUESTS + "the_demos_desk_is_served_as_a_remote_agent",
    "external-agents json 1": EXCHANGES + "an_a2a_agent_asks_for_an_approval_with_the_part_that_is_shown",
    **{
        f"rest {kind} 1": REQUESTS + "rest_gives_the_run_and_the_events_that_are_shown"
        for kind in ("sh", "json", "text")
    },
    "security python 1": FILES + "a_folders_models_and_routes_are_served_to_whom_the_function_signs_in",
    "sessions python 1": FILES + "a_session_is_continued_by_its_name",
    "sessions python 2": "runs/test_steering.py::test_the_manuals_example_runs",
    "slack json 1": "protocols/slack/test_slack.py::test_the_manuals_app_manifest",
    "stored-agents sh 1": REQUESTS + "a_described_agent_is_stored",
    "stored-agents sh 2": COMMANDS + "init_stores_one_described_agent_and_writes_another",
    "teams python 1": "graphs/test_manual.py::test_the_python_example_in_the_manual_runs",
    "support python 1": "examples/test_support.py::test_the_manuals_example_runs",
    "support sh 1": COMMANDS + "the_support_desk_starts",
    "tools markdown 1": FILES + "the_skill_is_read_as_a_resource",
    "tools python 1": FILES + "the_skill_is_read_as_a_resource",
    "tools python 2": "runs/test_files.py::test_the_manuals_example_runs",
    "tutorial *": "manual/test_tutorial.py::test_the_tutorial_can_be_followed",
    "vercel jsx 1": "protocols/vercel/test_chats.py::test_the_manuals_page_works",
}

NOT_RUN = {
    "architecture mermaid 1": "a diagram",
    "deploy sh 4": "needs Docker and a cluster; the page says what was checked instead",
    "index sh 1": "installs the project, as the tests of installing do in folders of their own",
    "performance sh": "the benchmarks take minutes on a quiet machine",
}


def covers(claim, page, language, number):
    name, kind, *numbers = claim.split()
    return name in ("*", page.stem) and kind in ("*", language) and (not numbers or str(number) in numbers)


def numbered(page):
    languages = [language for language, _ in all_blocks(page)]
    return [(page, language, languages[: index + 1].count(language)) for index, language in enumerate(languages)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_claimed(page):
    claims = RUN | NOT_RUN
    assert [block[1:] for block in numbered(page) if not any(covers(claim, *block) for claim in claims)] == []


def test_every_claim_has_its_block_and_its_test():
    every = [block for page in PAGES for block in numbered(page)]
    assert [claim for claim in RUN | NOT_RUN if not any(covers(claim, *block) for block in every)] == []
    for test in RUN.values():
        path, _, name = test.partition("::")
        assert f"def {name}" in (ROOT / "tests" / path).read_text(encoding="utf-8"), test


def test_every_command_line_is_one_that_agentpool_takes():
    """This also holds for the blocks that are not run."""
    lines = [line for page in PAGES for text in blocks(page, "sh") for line in text.splitlines()]
    commands = [shlex.split(line.partition(" > ")[0], comments=True) for line in lines if re.match("agentpool ", line)]
    assert commands
    for _, *arguments in commands:
        command = typer.main.get_command(app)
        while group := getattr(command, "commands", None):
            command = group[arguments.pop(0) if arguments[0] in group else "list"]
        command.make_context("agentpool", arguments)
