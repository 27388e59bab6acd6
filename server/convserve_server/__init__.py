"""The server. It never imports torch."""

import os

# numpy's BLAS would start a spinning thread for each of the host's cores. Work here is spread by
# the batcher and by onnxruntime instead.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# gRPC's core would print each failed TLS handshake, in a format of its own.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
