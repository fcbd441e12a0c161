"""Every call that a gRPC server has, as it says itself."""

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

HEALTH = "/grpc.health.v1.Health/"


def bearer(key):
    return [("authorization", f"Bearer {key}")]


class _WithKey(grpc.StreamStreamClientInterceptor):
    def __init__(self, key):
        self._metadata = bearer(key)

    def intercept_stream_stream(self, continuation, details, requests):
        return continuation(details._replace(metadata=self._metadata), requests)


def reflected_methods(channel, key):
    database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, _WithKey(key)))
    services = map(DescriptorPool(database).FindServiceByName, database.get_services())
    return [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]


def code_of(channel, method, metadata=None):
    """For one empty request, as far as the first reply."""
    call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=30)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return grpc.StatusCode.OK
