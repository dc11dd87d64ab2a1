"""Tools for logs in OpenSearch. The model's input is only used as a value in a query, never as query syntax."""

import os
import re
from collections import Counter
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_ai.exceptions import ToolFailed

from agentpool.extras import install_advice

try:
    from opensearchpy import OpenSearch
except ImportError as error:
    raise ImportError(f"this example {install_advice('log-monitor')}") from error

# The fields of your index: a date, two keywords and a text.
TIME, SERVICE, LEVEL, MESSAGE = "@timestamp", "service", "level", "message"
NEWEST_FIRST = f"{TIME}:desc"
EMBEDDING = "message_embedding"
ERROR_LEVELS = ("error", "fatal", "critical")
SAMPLE = 200  # how many of the latest errors are sorted into patterns

if not os.environ.get("OPENSEARCH_URL"):
    raise RuntimeError("set OPENSEARCH_URL, such as https://user:password@logs.example.com:9200")

Json = dict[str, Any]
Level = Literal["debug", "info", "warn", "warning", "error", "fatal", "critical"]
Minutes = Annotated[int, Field(ge=1, le=30 * 24 * 60)]
Limit = Annotated[int, Field(ge=1, le=100)]
Text = Annotated[str, Field(min_length=1, max_length=1000)]


def query_logs(
    words: Text | None = None,
    service: Text | None = None,
    level: Level | None = None,
    minutes: Minutes = 60,
    limit: Limit = 20,
) -> Json:
    """Find log lines, newest first.

    Args:
        words: Words that the message must all have. There are no operators or wildcards.
        service: The service's exact name.
        level: Only lines of this level.
        minutes: How far back to look.
        limit: How many lines to return.
    """
    filters = _scope(service, minutes)
    if level:
        filters.append(_level_in(level))
    if words:
        filters.append({"match": {MESSAGE: {"query": words, "operator": "and"}}})
    found = _search({"bool": {"filter": filters}}, size=limit, sort=NEWEST_FIRST)
    return {"total": found["hits"]["total"]["value"], "lines": _lines(found)}


def find_similar_logs(description: Text, service: Text | None = None, minutes: Minutes = 60, limit: Limit = 10) -> Json:
    """Find the log lines that are closest to a description, best first.

    Args:
        description: What happened, such as "the bank did not answer in time".
        service: The service's exact name.
        minutes: How far back to look.
        limit: How many lines to return.
    """
    scope = _scope(service, minutes)
    if model := os.environ.get("OPENSEARCH_MODEL_ID"):
        nearest = {"query_text": description, "model_id": model, "k": limit, "filter": {"bool": {"filter": scope}}}
        return {"ranked_by": "meaning", "lines": _lines(_search({"neural": {EMBEDDING: nearest}}, size=limit))}
    query = {"bool": {"filter": scope, "must": [{"match": {MESSAGE: {"query": description}}}]}}
    return {"ranked_by": "shared words, as no embedding model is set", "lines": _lines(_search(query, size=limit))}


def analyze_logs(service: Text | None = None, minutes: Minutes = 15) -> Json:
    """Count log lines, and give the percentage that are errors, with the commonest kinds of error.

    Args:
        service: The service's exact name. Default: all services.
        minutes: How far back to look.
    """
    found = _search(
        {"bool": {"filter": _scope(service, minutes)}},
        aggs={"levels": {"terms": {"field": LEVEL, "size": 50, "missing": "none"}}},
        post_filter=_level_in(*ERROR_LEVELS),  # so the counts are of all lines, and the hits are the errors
        size=SAMPLE,
        sort=NEWEST_FIRST,
    )
    counts = found.get("aggregations", {}).get("levels", {})
    levels: Json = {bucket["key"]: bucket["doc_count"] for bucket in counts.get("buckets", ())}
    total, errors = sum(levels.values()) + counts.get("sum_other_doc_count", 0), found["hits"]["total"]["value"]
    if not total:
        return {"total": 0, "error_rate": None, "note": "There are no lines, so the rate is unknown. It is not 0."}
    patterns = Counter(re.sub(r"[\w-]*\d[\w-]*", "#", line["message"]) for line in _lines(found))
    return {
        "total": total,
        "errors": errors,
        "error_rate": 100 * errors / total,
        "levels": levels,
        "patterns": dict(patterns.most_common(10)),
        "errors_in_patterns": patterns.total(),
    }


def _scope(service: str | None, minutes: int) -> list[Json]:
    recent: Json = {"range": {TIME: {"gte": f"now-{minutes}m"}}}
    return [recent, {"term": {SERVICE: {"value": service}}}] if service else [recent]


def _level_in(*levels: str) -> Json:
    return {"terms": {LEVEL: [spelling for level in levels for spelling in (level, level.upper(), level.title())]}}


def _search(query: Json, sort: str | None = None, **options: Any) -> Json:
    shown = [field.removesuffix(".keyword") for field in (TIME, SERVICE, LEVEL, MESSAGE)]
    body = {"query": query, "track_total_hits": True, "_source": shown, **options}
    params = {"sort": sort} if sort else {}
    client = _client(os.environ["OPENSEARCH_URL"], os.environ.get("OPENSEARCH_CA_FILE"))
    found: Json = client.search(index=os.environ.get("OPENSEARCH_INDEX", "logs-*"), body=body, params=params)
    if found["timed_out"] or found["_shards"]["failed"]:
        raise ToolFailed("OpenSearch searched only some of the logs, so any figure would be wrong.")
    return found


def _lines(found: Json) -> list[Json]:
    sources = (hit["_source"] for hit in found["hits"]["hits"])
    return [{**source, "message": str(source.get(MESSAGE, ""))[:500]} for source in sources]


@cache
def _client(url: str, ca_file: str | None) -> OpenSearch:
    return OpenSearch(url, ca_certs=ca_file, timeout=30)
