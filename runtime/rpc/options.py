"""What gRPC clients and servers must agree on."""

# Every call to a worker names that worker in this header. A new process that has taken over a
# dead worker's port can then refuse calls that were meant for the dead one.
WORKER_ID_HEADER = "baton-worker-id"

_MAX_MESSAGE_BYTES = 256 << 20  # Tokenizers and cache snapshots are far above gRPC's 4 MiB.
MESSAGE_SIZE_OPTIONS = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
]
