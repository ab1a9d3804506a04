"""Buckets on 127.0.0.1, and an environment in which no client looks for any other host or for credentials."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request

_GCS = "from gcp_storage_emulator.server import create_server as make; import time; "
_GCS += "make('127.0.0.1', {port}, in_memory=True, default_bucket='bucket').start(); time.sleep(3600)"
_S3 = "from moto.server import main; main(['-H', '127.0.0.1', '-p', '{port}'])"
_NOWHERE = "127.0.0.1:9"


@contextlib.contextmanager
def emulated_bucket(scheme, home):
    """Yields the environment for processes that use `SCHEME://bucket`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("AWS_", "GOOGLE_"))} | {
        **dict.fromkeys(["HOME", "XDG_CONFIG_HOME", "CLOUDSDK_CONFIG"], str(home)),
        **dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY"], f"http://{_NOWHERE}"),
        **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1"),
        **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"], _NOWHERE),
        **dict.fromkeys(["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL", "AWS_ENDPOINT_URL"], url),
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
        "FSSPEC_GS": json.dumps({"token": "anon"}),
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
        "AWS_EC2_METADATA_DISABLED": "true",
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "anonymous"),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    command = [sys.executable, "-c", {"gs": _GCS, "s3": _S3}[scheme].format(port=port)]
    with subprocess.Popen(command, env=environment, cwd=home, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_for(port, server)
            if scheme == "s3":
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                direct.open(urllib.request.Request(f"{url}/bucket", method="PUT")).close()
            yield environment
        finally:
            server.kill()


def _wait_for(port, server):
    while server.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise RuntimeError("The emulator did not start.")
