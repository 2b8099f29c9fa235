"""Uploads over a connection that drops."""

import io
import itertools
from types import SimpleNamespace

from travis.workers.transport import client, machine


async def test_upload_survives_lost_calls_and_lost_results(monkeypatch):
    monkeypatch.setattr(client, "_CHUNK_BYTES", 4)
    outcomes = itertools.cycle(["call lost", "result lost", "delivered"])

    def run_on_machine(wrapper, function, *args, workers):
        if (outcome := next(outcomes)) != "call lost":
            function(*args)
        if outcome != "delivered":
            raise ConnectionResetError
        return dict.fromkeys(workers)

    cluster_client = client.ClusterClient("scheduler", SimpleNamespace(run=run_on_machine))
    upload_id = await cluster_client.upload_file("alpha", io.BytesIO(b"0123456789"))
    assert machine.get_upload_path(upload_id).read_bytes() == b"0123456789"
