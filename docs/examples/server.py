"""An HTTP server that stops without failing a request, even on a keep-alive connection.

docs/draining.md explains the steps. It needs the node's address, status.hostIP, in HOST_IP.
"""

import logging
import os
import signal
import socket
import threading
import time
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# All in seconds.
STOP_TIMEOUT = 28  # Just under the pod's terminationGracePeriodSeconds.
GATE_TIMEOUT = 20  # A cloud's load balancer may need more, under a Local policy.
FALLBACK_SLEEP = 5  # For when the gate cannot be asked.
HANDSHAKE_TIME = 0.25

stopping = threading.Event()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = b"hello\n"
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", str(len(body)))
        if stopping.is_set():
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, *_):
        pass


class Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    request_queue_size = socket.SOMAXCONN


def wait_for_gate():
    gate = HTTPConnection(os.environ.get("HOST_IP", ""), 10266, timeout=GATE_TIMEOUT + 1)
    gate.request("GET", f"/drain?timeout={GATE_TIMEOUT}s")
    with gate.getresponse() as response:
        body = response.read().decode()
    if response.status not in (HTTPStatus.OK, HTTPStatus.GATEWAY_TIMEOUT):
        raise HTTPException(f"{response.status}: {body}")
    logging.info("the drain gate answered %s", body)


def main():
    logging.basicConfig(level=logging.INFO)
    # Threads inherit the mask, so the signal stays pending until sigwait takes it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    server = Server(("", 8080), Handler)
    acceptor = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
    acceptor.start()
    logging.info("listening")
    signal.sigwait({signal.SIGTERM})
    deadline = time.monotonic() + STOP_TIMEOUT

    # 1. End each connection with its next response. Closing an idle one would fail a request that
    # is on its way.
    stopping.set()

    # 2. Wait until no new connection can come, and accept those that were already on their way.
    try:
        wait_for_gate()
    except (OSError, HTTPException) as error:
        logging.warning("cannot ask the drain gate, so sleeping for %ss: %s", FALLBACK_SLEEP, error)
        time.sleep(FALLBACK_SLEEP)
    time.sleep(HANDSHAKE_TIME)
    server.shutdown()
    acceptor.join()
    server.server_close()

    # 3. Wait until each client has had its last response, or has closed its connection. Every
    # thread but this one serves a connection.
    while threading.active_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.02)
    logging.info("stopping with %d connections open", threading.active_count() - 1)


if __name__ == "__main__":
    main()
