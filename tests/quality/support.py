"""Small score, label and transcript files, and an endpoint that answers as it is told."""

import csv
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from otel_callreceipt import quality

AS_OF = "2026-06-30"


def scored(call_id, score, metric="coherence", at="2026-06-15T12:00:00Z", **more):
    return {"call_id": call_id, "metric": metric, "score": score, "evaluated_at": at, **more}


def labelled(call_id, score, metric="coherence", by="ann", at="2026-06-20T12:00:00Z", **more):
    return {"call_id": call_id, "metric": metric, "score": score, "labeller": by, "labelled_at": at, **more}


def write(name, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        if name.endswith(".csv"):
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return name


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def with_gaps(counts, judge=3, prefix="c", **more):
    """Scores and labels whose gaps are the keys of `counts`."""
    gaps = [gap for gap, count in counts.items() for _ in range(count)]
    return (
        [scored(f"{prefix}{n}", judge, **more) for n in range(len(gaps))],
        [labelled(f"{prefix}{n}", judge + gap) for n, gap in enumerate(gaps)],
    )


def figures(scores, labels=(), settings=None, **options):
    files = write("scores.jsonl", scores), write("labels.jsonl", labels)
    settings = quality.QualitySettings.parse(settings or {}, "test")
    return quality.report(*files, settings=settings, **{"as_of": AS_OF, **options}).metrics


def chat(call_id, said="Book me in for Tuesday.", reply="You are booked for Tuesday."):
    return {
        "call_id": call_id,
        "messages": [{"role": "user", "content": said}, {"role": "assistant", "content": reply}],
    }


def completion(content='{"reason": "Fine.", "score": 4}', finish="stop", usage=None, **message):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": content, **message}}
    return 200, {"choices": [choice], "usage": usage}


class Endpoint(ThreadingHTTPServer):
    """`reply` takes a request's body and gives a status, a body and perhaps headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.headers, self.reply = [], [], lambda request: completion()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def settings(self, **more):
        return quality.QualitySettings(**{"endpoint": self.url, "model": "m", "retries": 0, **more})

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # some tests kill the client
            super().handle_error(request, address)

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        status, body, *headers = self.server.reply(request)
        self.send_response(status)
        for name, value in {"content-type": "application/json", "retry-after-ms": "1", **dict(*headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *details):
        pass
