"""OpenSearch holding some log lines: a stand-in, or the real program.

TEST_OPENSEARCH=path/to/bin/opensearch    also run the tests against this program
TEST_OPENSEARCH_SPEC=path/to/spec         check the stand-in's traffic against opensearch-api-specification
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import yaml
from jsonschema import Draft202012Validator
from opensearchpy import OpenSearch, helpers
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from tests.support.daemon import DEADLINE, child_env, free_port, is_listening, wait_until

PROGRAM, SPEC = os.environ.get("TEST_OPENSEARCH"), os.environ.get("TEST_OPENSEARCH_SPEC")
JSON = "content/application~1json"
FIELDS = {"@timestamp": "date", "service": "keyword", "level": "keyword", "message": "text"}


def stand_in(lines):
    """An answer for `Site`. It knows the queries that the example makes, and fails on any other."""

    def answer(request):
        assert (request.method, unquote(request.path)) == ("POST", "/logs-*/_search")
        body = request.json
        _check(body, f"requestBodies/search/{JSON}")
        for name, (value,) in request.query.items():
            _check(value, f"parameters/search::query.{name}")
        matched = [line for line in lines if _matches(body["query"], line)]
        hits = [line for line in matched if "post_filter" not in body or _matches(body["post_filter"], line)]
        if request.query:
            assert request.query == {"sort": ["@timestamp:desc"]}
            hits.sort(key=lambda line: line["@timestamp"], reverse=True)
        shown = [{"_index": "logs-1", "_id": str(id), "_source": line} for id, line in enumerate(hits[: body["size"]])]
        found = {
            "took": 1,
            "timed_out": False,
            "_shards": {"total": 1, "successful": 1, "skipped": 0, "failed": 0},
            "hits": {"total": {"value": len(hits), "relation": "eq"}, "max_score": None, "hits": shown},
        }
        for name, aggregation in body.get("aggs", {}).items():
            counts = Counter(line[aggregation["terms"]["field"]] for line in matched)
            buckets = [{"key": key, "doc_count": count} for key, count in counts.most_common()]
            found["aggregations"] = {
                name: {"sum_other_doc_count": 0, "doc_count_error_upper_bound": 0, "buckets": buckets}
            }
        _check(found, f"responses/search@200/{JSON}")
        return 200, found

    return answer


def _matches(query, line):
    ((kind, terms),) = query.items()
    if kind == "bool":
        return all(_matches(part, line) for clause in ("filter", "must") for part in terms.get(clause, ()))
    ((field, wanted),) = terms.items()
    match kind:
        case "term":
            return line[field] == wanted["value"]
        case "terms":
            return line[field] in wanted
        case "range":
            minutes = int(re.fullmatch(r"now-(\d+)m", wanted["gte"])[1])
            return datetime.fromisoformat(line[field]) >= datetime.now(UTC) - timedelta(minutes=minutes)
        case "match":
            words, asked = (re.findall(r"\w+", text.lower()) for text in (line[field], wanted["query"]))
            return bool(asked) and (all if wanted.get("operator") == "and" else any)(word in words for word in asked)
        case "neural":  # it has no model, so it applies only the filter
            return _matches(wanted["filter"], line)
    raise AssertionError(f"the stand-in does not know {kind}")


def _check(value, component):
    if SPEC:
        core = (Path(SPEC).resolve() / "namespaces/_core.yaml").as_uri()
        schema = {"$ref": f"{core}#/components/{component}/schema"}
        Draft202012Validator(schema, registry=Registry(retrieve=_schema_file)).validate(value)


@cache
def _schema_file(uri):
    return DRAFT202012.create_resource(yaml.load(Path(uri.removeprefix("file://")).read_bytes(), yaml.CSafeLoader))


@contextmanager
def real(lines):
    """Starts `PROGRAM` on loopback, and gives its URL."""
    with tempfile.TemporaryDirectory() as folder, _serving(Path(folder)) as url:
        with OpenSearch(url, timeout=DEADLINE) as client:
            client.cluster.health(wait_for_status="yellow")
            properties = {name: {"type": kind} for name, kind in FIELDS.items()}
            client.indices.create(index="logs-1", body={"mappings": {"properties": properties}})
            helpers.bulk(client, lines, index="logs-1", refresh=True)
        yield url


@contextmanager
def _serving(folder):
    port, home = free_port(), Path(PROGRAM).resolve().parents[1]
    (home / "plugins").mkdir(exist_ok=True)  # conda leaves out empty folders, and OpenSearch needs this one
    shutil.copytree(home / "config", folder / "config")
    settings = {
        "network.host": "127.0.0.1",
        "http.port": port,
        "transport.port": free_port(),
        "discovery.type": "single-node",
        "path.data": str(folder / "data"),
        "path.logs": str(folder / "logs"),
        "cluster.routing.allocation.disk.threshold_enabled": False,
    }
    (folder / "config/opensearch.yml").write_text(yaml.safe_dump(settings))
    env = {"OPENSEARCH_PATH_CONF": str(folder / "config"), "OPENSEARCH_JAVA_OPTS": "-XX:TieredStopAtLevel=1"}
    if (java := Path(PROGRAM).with_name("java")).exists():  # as in a conda environment
        env["OPENSEARCH_JAVA_HOME"] = str(java.resolve().parents[1])
    options = folder / "config/jvm.options"
    options.write_text(re.sub(r".*gc\.log.*", "", options.read_text()))  # that log would go into the installation
    user = "nobody" if os.geteuid() == 0 else None  # OpenSearch must be run by an ordinary user
    if user:
        for path in (folder, *folder.rglob("*")):
            shutil.chown(path, user)
    log = folder / "output.log"
    with log.open("wb") as output:
        process = subprocess.Popen([PROGRAM], env=child_env(env), cwd=folder, user=user, stdout=output, stderr=output)
    try:
        wait_until(lambda: process.poll() is not None or is_listening(port), 2 * DEADLINE)
        assert process.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait(DEADLINE)
