"""What tests ask of any running cell, fake or real."""

import time
import urllib.request

import grpc
from prometheus_client.parser import text_string_to_metric_families

from tercet.v1 import inference_pb2, inference_pb2_grpc
from tests.support.chat_model import chat_model


def __getattr__(name):
    """MODEL is chosen when a test first imports it, so that the other tests need no hub."""
    if name == "MODEL":
        return chat_model()
    raise AttributeError(name)


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


class Endpoints:
    def __init__(self, http_address, grpc_address, *, api_key=None, grpc_socket=None):
        self.http_url = f"http://{http_address}"
        self.grpc_address = grpc_address
        self.channel = grpc.insecure_channel(
            f"unix:{grpc_socket}" if grpc_socket else grpc_address, [("grpc.max_receive_message_length", -1)]
        )
        self._metadata = [("authorization", f"Bearer {api_key}")] if api_key else None
        self.stub = inference_pb2_grpc.InferenceServiceStub(self.channel)

    def status(self):
        return self.stub.GetStatus(inference_pb2.GetStatusRequest(), timeout=30, metadata=self._metadata)

    def metric(self, name, **labels):
        with urllib.request.urlopen(f"{self.http_url}/metrics", timeout=30) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        (value,) = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        return value

    def wait_idle(self):
        """Fails unless every sequence ends and every block returns."""

        def idle():
            status = self.status()
            blocks_used = sum(worker.kv_blocks_used for worker in status.workers)
            return status.requests_running == status.requests_waiting == blocks_used == 0

        wait_until(idle)
