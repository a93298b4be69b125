"""OTLP receivers on loopback that keep what they are sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class Received:
    def __init__(self):
        self.bodies, self.metrics, self.headers, self.status, self.refused = [], [], {}, 200, threading.Event()

    def spans(self, name):
        requests = map(messages.ExportTraceServiceRequest.FromString, self.bodies)
        spans = (s for request in requests for r in request.resource_spans for g in r.scope_spans for s in g.spans)
        return [
            {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}
            for span in spans
            if span.name == name
        ]


@contextmanager
def receiver(protocol):
    received = Received()
    with (_grpc if protocol == "grpc" else _http)(received) as port:
        received.endpoint = f"http://127.0.0.1:{port}"
        yield received


@contextmanager
def _http(received):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["Content-Length"])), received.status
            if status == 200:
                received.headers = {name.lower(): value for name, value in self.headers.items()}
                (received.bodies if self.path.endswith("/v1/traces") else received.metrics).append(body)
            else:
                received.refused.set()
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server.server_port
        server.shutdown()


@contextmanager
def _grpc(received):
    class Service(service.TraceServiceServicer):
        def Export(self, request, context):
            received.headers = dict(context.invocation_metadata())
            received.bodies.append(request.SerializeToString())
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(2))
    service.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield port
    server.stop(0).wait()
