"""A process with threads cannot enter a namespace, so the tests that need Ray run in a new one."""

import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.cluster.isolation import isolated

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "files", ["routed replicated split", "alone"], ids=["on a shared Ray", "on a Ray of their own"]
)
def test_on_ray(files):
    paths = [HERE / f"ray_{name}.py" for name in files.split()]
    # Not under tmp_path, which is too long for the sockets that Ray keeps there.
    with tempfile.TemporaryDirectory() as folder:
        ray_settings = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex()}
        outcome = subprocess.run(
            isolated("-m", "pytest", "-p", "no:cacheprovider", *paths),
            env=os.environ | ray_settings | {"RAY_ADDRESS": "local"},
            cwd=HERE.parent.parent,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    assert outcome.returncode == 0, outcome.stdout
