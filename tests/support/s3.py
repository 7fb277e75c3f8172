"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from redea.fleet.trial import free_port
from tests.support.cli import until

KEY, SECRET = "dummy-access", "dummy-9c1e7a4f0b5d"


@contextlib.contextmanager
def s3_server():
    """Gives the variables that lead to it. It has one bucket, `blobs`."""
    with tempfile.TemporaryDirectory(prefix="redea-s3-") as folder:
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        flags = ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": folder,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 16,
            "volume.max": 30,
            "volume.minFreeSpace": 0,
            "filer.localSocket": f"{folder}/filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.port.iceberg": 0,
        }
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        with open(f"{folder}/log", "wb") as log:
            process = subprocess.Popen(
                ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())],
                cwd=folder,
                env={"PATH": os.environ["PATH"], "HOME": folder},
                stdout=log,
                stderr=log,
            )

        def listens():
            assert process.poll() is None, Path(folder, "log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

        try:
            until(listens)
            signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY}:{SECRET}"]
            make = ["curl", "-fsS", "--noproxy", "*", "-X", "PUT", *signed, f"{endpoint}/blobs"]
            subprocess.run(make, check=True)
            yield {
                "AWS_ENDPOINT_URL": endpoint,
                "AWS_ACCESS_KEY_ID": KEY,
                "AWS_SECRET_ACCESS_KEY": SECRET,
            }
        finally:
            process.kill()
            process.wait()
            for part in parts:  # no flag moves these
                port = ports[f"{part}.port.grpc"]
                Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)
