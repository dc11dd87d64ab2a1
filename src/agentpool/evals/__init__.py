"""Datasets, metrics and optimisers. This package needs the extra `evals`.

report = await evaluate(pool["desk"], Dataset.load("cases.jsonl"), [exact_match])
result = await optimize(build, {"prompt": "Be brief."}, dataset, GridSearch({"prompt": prompts}))
"""

from importlib.util import find_spec

from agentpool.errors import Unavailable
from agentpool.extras import install_advice

if find_spec("pydantic_evals") is None:
    raise Unavailable(f"Evaluation {install_advice('evals')}")

from agentpool.evals.datasets import Case, Dataset
from agentpool.evals.evaluation import evaluate
from agentpool.evals.metrics import (
    Attempt,
    Judge,
    Metric,
    Score,
    contains_terms,
    exact_match,
    key_match,
    tools_called,
)
from agentpool.evals.optimization import (
    Budget,
    GridSearch,
    NoOptimizer,
    Optimization,
    Optimizer,
    PromptFitter,
    Trial,
    Trials,
    optimize,
)
from agentpool.evals.reports import CaseResult, Report

__all__ = [
    "Attempt",
    "Budget",
    "Case",
    "CaseResult",
    "Dataset",
    "GridSearch",
    "Judge",
    "Metric",
    "NoOptimizer",
    "Optimization",
    "Optimizer",
    "PromptFitter",
    "Report",
    "Score",
    "Trial",
    "Trials",
    "contains_terms",
    "evaluate",
    "exact_match",
    "key_match",
    "optimize",
    "tools_called",
]
