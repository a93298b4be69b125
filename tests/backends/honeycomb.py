"""A loopback stand-in for Honeycomb, written from its API reference. It takes OTLP, and runs grouping queries."""

import gzip
import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from otel_callreceipt.release.formats.otlp import from_protobuf

KEY, INGEST_KEY = "configuration-key", "ingest-key"
OPERATORS = {
    "=": lambda found, wanted: found == wanted,
    "in": lambda found, wanted: found in wanted,
    "starts-with": lambda found, wanted: str(found).startswith(wanted),
}


class Stub(ThreadingHTTPServer):
    """For a `with` block. `answer(path, headers, body)` gives a status, a reply and perhaps headers."""

    def __init__(self, answer=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        if answer:
            self.answer = answer

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.requests.append((self.path, self.headers))
        status, reply, *headers = self.server.answer(self.path, self.headers, body)
        self.send_response(status)
        for name, value in dict(*headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *details):
        pass


class Honeycomb(Stub):
    def __init__(self):
        super().__init__()
        self.events = []  # each with its time in seconds under "at"
        self.enterprise, self.rate_limited, self.failure = True, 0, None
        self.made = {"queries": [], "query_annotations": [], "query_results": [], "boards": [], "triggers": []}

    def store(self, spans):
        for span in spans:
            fields = {k: json.dumps(v) if isinstance(v, list) else v for k, v in span.attributes.items()}
            basics = {"name": span.name, "trace.trace_id": span.trace_id, "service.name": span.service}
            self.events.append(fields | basics | {"at": span.start_ns / 1e9})

    def answer(self, path, headers, body):
        if headers.get("X-Honeycomb-Team") != (INGEST_KEY if path.startswith("/v1/") else KEY):
            return 401, {"error": "unknown API key - check your credentials"}
        if path.startswith("/v1/"):
            self.store(from_protobuf(body) if path == "/v1/traces" else ())
            return 200, b""
        kind, *rest = path.split("/")[2:]
        if rest and rest[0] != "__all__" and not self._dataset(rest[0]):
            return 404, {"error": "dataset not found"}
        columns = {name for event in self._dataset(*rest[:1]) for name in event}
        if kind == "columns":
            return 200, [{"key_name": name} for name in sorted(columns)]
        if kind == "query_results":
            return self._result(rest[0], rest[1:], body)
        if not body:
            return 200, self.made[kind]
        made = json.loads(body)
        if query := made if kind == "queries" else made.get("query"):
            named = [
                *query.get("breakdowns", ()),
                *(p.get("column", "name") for p in query["filters"] + query["calculations"]),
            ]
            if (
                not columns.issuperset(named)
                or len(query.get("breakdowns", ())) > 100
                or query.get("limit", 1) > 10_000
            ):
                return 422, {"error": "the query names an unknown column, or is past a limit"}
        self.made[kind].append(made)
        return 200, made | {"id": str(len(self.made[kind]) - 1)}

    def _dataset(self, name="__all__"):
        """Each service's spans go to a dataset of its name."""
        return [event for event in self.events if name in ("__all__", event["service.name"])]

    def _result(self, dataset, result_id, body):
        if not self.enterprise:
            return 403, {"error": "this API key isn't allowed to access the Query Data API"}
        results = self.made["query_results"]
        if not result_id:
            if self.rate_limited:
                self.rate_limited -= 1
                return 429, {"error": "rate limited"}, {"Retry-After": formatdate(time.time() + 30, usegmt=True)}
            asked = json.loads(body)
            query = self.made["queries"][int(asked["query_id"])]
            if query["start_time"] < time.time() - 7 * 86_400 or query["end_time"] - query["start_time"] > 7 * 86_400:
                return 400, {"error": "only the last 7 days can be queried"}
            limit = min(query.get("limit", 100), asked.get("limit", 1000), 10_000 if asked["disable_series"] else 1000)
            rows = [{"data": row} for row in self.run(query, dataset)[:limit]]
            results.append([None, rows])  # the first poll finds nothing
            return 201, {"id": str(len(results) - 1), "complete": False}
        if (rows := results[int(result_id[0])].pop(0)) is None:
            return 200, {"id": result_id[0], "complete": False}
        ending = {"error": self.failure} if self.failure else {"data": {"results": rows}}
        return 200, {"id": result_id[0], "complete": True, **ending}

    def run(self, query, dataset="__all__"):
        start, end = query.get("start_time", time.time() - 86_400), query.get("end_time", time.time())
        grain = 60 if end - start <= 6 * 3600 else 300 if end - start <= 2 * 86_400 else 1800
        groups, names = {}, query.get("breakdowns", ())
        for event in self._dataset(dataset):
            if start - start % grain <= event["at"] < end - end % grain and all(
                OPERATORS[test["op"]](event.get(test["column"]), test["value"]) for test in query["filters"]
            ):
                groups.setdefault(tuple(event.get(name) for name in names), []).append(event)
        (calculation,) = query["calculations"]
        figure = {"COUNT": len, "COUNT_DISTINCT": lambda values: len(set(values)), "MAX": max}[calculation["op"]]
        return [
            dict(zip(names, key, strict=True))
            | {calculation["op"]: figure([e.get(calculation.get("column")) for e in events])}
            for key, events in groups.items()
        ]
