"""A real gRPC server and client. Each is a process, since grpc's threads would not stay in a namespace."""

import json
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

TLS_PORT, PLAIN_PORT = 50443, 50080


def _token(context):
    return dict(context.invocation_metadata()).get("authorization", "none")


def _echo(request, context):
    context.set_trailing_metadata([("x-trailer", _token(context))])
    if request == b"fail":
        context.abort(grpc.StatusCode.NOT_FOUND, f"no {_token(context)}")
    return request + _token(context).encode()


def _chat(requests, context):
    for request in requests:
        yield request + _token(context).encode()


def serve(bundle):
    pem = Path(bundle).read_bytes()
    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(_echo),
        "Chat": grpc.stream_stream_rpc_method_handler(_chat),
    }
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("test", methods)])
    server.add_secure_port(f"0.0.0.0:{TLS_PORT}", grpc.ssl_server_credentials([(pem, pem)]))
    server.add_insecure_port(f"0.0.0.0:{PLAIN_PORT}")
    server.start()
    print(flush=True)
    sys.stdin.read()


def _failure(call, request):
    try:
        call(request, timeout=60)
    except grpc.RpcError as error:
        return [error.code().name, error.details()]


def _try_all(channel):
    echo = channel.unary_unary("/test/Echo")
    reply, call = echo.with_call(b"hi ", timeout=60)
    large = bytes(range(256)) * 12000
    # Each message is sent only once the one before it has been answered.
    outbox, chat = queue.Queue(), []
    replies = channel.stream_stream("/test/Chat")(iter(outbox.get, None), timeout=60)
    for number in range(3):
        outbox.put(b"%d " % number)
        chat.append(next(replies).decode())
    outbox.put(None)
    futures = [echo.future(b"", timeout=60) for _ in range(150)]
    return {
        "unary": reply.decode(),
        "trailer": dict(call.trailing_metadata())["x-trailer"],
        "large": echo(large, timeout=60, compression=grpc.Compression.Gzip).startswith(large),
        "chat": [*chat, *replies],
        "many": len({future.result() for future in futures}),
        "failure": _failure(echo, b"fail"),
        "refusal": _failure(channel.unary_unary("/test/Forbidden"), b""),
    }


def call(address, host, ca_pem):
    options = [("grpc.default_authority", host), ("grpc.enable_http_proxy", 0)]
    trust = grpc.ssl_channel_credentials(ca_pem.encode())
    channels = (
        grpc.secure_channel(f"ipv4:{address}:{TLS_PORT}", trust, options),
        grpc.insecure_channel(f"ipv4:{address}:{PLAIN_PORT}", options),
    )
    print(json.dumps([_try_all(channel) for channel in channels]))


if __name__ == "__main__":
    {"serve": serve, "call": call}[sys.argv[1]](*sys.argv[2:])
