"""Runs an example through a relay that breaks its first stream."""

import contextlib
import select
import socket
import socketserver
import struct
import threading

from tests.languages.tools import check_example
from tests.support.fake_cell import fake_cell

QUIET_SECONDS = 0.05


def check_resuming(run_example, *, reset):
    """As with a killed scheduler, the connection either ends or is `reset`."""
    with fake_cell() as cell:
        host, _, port = cell.grpc_address.rpartition(":")
        model = cell.status().model.encode()  # Only a stream's first message names it.
        broken = threading.Event()

        def count_up_and_stall(sequence):
            cell.worker.paused = len(sequence.output) >= 3 and not broken.is_set()
            return 500 + len(sequence.output)

        class Relay(socketserver.BaseRequestHandler):
            def handle(self):
                with socket.create_connection((host, port)) as server, contextlib.suppress(ConnectionError):
                    self.relay(self.request, server)

            def relay(self, client, server):
                has_begun = False
                while True:
                    ready, _, _ = select.select([client, server], [], [], QUIET_SECONDS)
                    if not ready and has_begun and cell.worker.paused:
                        return self.cut(client)
                    for source in ready:
                        if not (data := source.recv(65536)):
                            return
                        (server if source is client else client).sendall(data)
                        has_begun |= model in data

            def cut(self, client):
                if reset:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    client.close()
                broken.set()
                cell.worker.paused = False

        cell.worker.script, cell.worker.step_seconds = count_up_and_stall, 0.002
        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
            threading.Thread(target=relay.serve_forever, args=(QUIET_SECONDS,)).start()
            try:
                output = run_example(f"127.0.0.1:{relay.server_address[1]}")
            finally:
                relay.shutdown()
        assert broken.is_set()
        check_example(output, cell)
