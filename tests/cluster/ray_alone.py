"""Programs that start a Ray or join one, seen from outside."""

import ipaddress
import os
import re
import subprocess
import sys
from pathlib import Path

import anyio
import httpx
import psutil
import pytest
import ray

import callboard
from callboard.cluster import open_cluster
from callboard.testing import ScriptedModel
from tests.service.harness import COMPLETIONS, LOCAL_ONLY, scripted_command
from tests.support import until

SCRIPTED = """
import callboard.cluster.settings, callboard.testing
callboard.cluster.settings.load_model = lambda *_, **__: callboard.testing.ScriptedModel("Hi")
"""
CALLER = """
import anyio, callboard.cluster, callboard.testing

async def main():
    model = lambda: callboard.testing.ScriptedModel(tick_seconds=0.01)
    async with callboard.cluster.open_cluster(model, ray_options={"num_cpus": 0}) as cluster:
        async with cluster.stream("x", ignore_eos=True) as request:
            await anext(request)
            print("replica", cluster.replica_statistics()[0].pid, flush=True)
            await request.result()

anyio.run(main)
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_loopback(address):
    address = ipaddress.ip_address(address)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.anyio
async def test_serve_runs_a_cluster_on_loopback_and_leaves_no_process():
    command = scripted_command("", "serve", "--port", 0, "--replicas", 2)
    command[2] = SCRIPTED + command[2]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if "serving on" in line)
            async with httpx.AsyncClient(
                base_url=re.search(r"http://[^/]+", line)[0], **LOCAL_ONLY
            ) as http:
                answer = await http.post(COMPLETIONS, json={"prompt": "hi"})
            assert answer.json()["choices"][0]["text"] == "Hi"
            family = server.children(recursive=True)
            commands = [" ".join(process.cmdline()) for process in family]
            assert sum(command.startswith("ray::Replica") for command in commands) == 2
            assert not any("dashboard.py" in command for command in commands)
            sockets = [each for process in (server, *family) for each in process.net_connections()]
            assert len(sockets) > 5
            assert all(is_loopback(each.laddr.ip) for each in sockets)
            server.terminate()
            assert server.wait(60) == 0
            await until(lambda: all(map(is_gone, family)))
        finally:
            if not is_gone(server):
                server.kill()


@pytest.mark.anyio
async def test_a_caller_that_dies_takes_its_replicas_out_of_the_cluster(local_ray):
    joining = {
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps the caller on loopback too.
    }
    command = [sys.executable, "-c", CALLER]
    with psutil.Popen(
        command, env=os.environ | joining, stdout=subprocess.PIPE, text=True
    ) as caller:
        try:
            line = next(line for line in caller.stdout if line.startswith("replica"))
            replica = psutil.Process(int(line.split()[1]))
            assert replica in psutil.Process().children(recursive=True)
            assert replica not in caller.children(recursive=True)
        finally:
            caller.kill()
    await until(lambda: is_gone(replica))
    await until(lambda: {a["State"] for a in ray._private.state.actors().values()} == {"DEAD"})


@pytest.mark.anyio
async def test_replicas_that_ray_cannot_place_time_out(local_ray):
    nowhere = {"resources": {"unobtainium": 1}}
    with pytest.raises(callboard.EngineFailed, match="start_timeout"):
        async with open_cluster(ScriptedModel, ray_options=nowhere, start_timeout=0.2):
            pass


@pytest.mark.anyio
async def test_the_manuals_example_runs(local_ray, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "cluster.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    monkeypatch.setattr("callboard.cluster.settings.load_model", lambda _: ScriptedModel("Nile"))
    await anyio.to_thread.run_sync(exec, example, {"__name__": "__main__"})
    assert "Nile" in capsys.readouterr().out
