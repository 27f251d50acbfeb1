"""`python -m baton.with_secret`, as each container's entry point runs it."""

import os
import subprocess
import sys

import pytest


def start(file, **variables):
    show = "sh", "-c", 'printf %s "$BATON_CLUSTER_SECRET"'
    command = [sys.executable, "-P", "-m", "baton.with_secret", file, *show]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables)


def test_services_that_start_together_agree_on_a_new_private_secret(tmp_path):
    file = tmp_path / "cluster"
    (secret,) = {each.communicate()[0] for each in [start(file) for _ in range(6)]}
    assert len(secret) == 64
    assert start(file).communicate()[0] == secret
    assert (list(tmp_path.iterdir()), file.stat().st_mode & 0o777) == ([file], 0o600)
    assert start(tmp_path / "another").communicate()[0] != secret


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [("SECRET", "mine", "mine"), ("CA_FILE", "ca.pem", ""), ("TRUST", "insecure", "")],
)
def test_the_operators_own_choice_wins(tmp_path, name, value, secret):
    process = start(tmp_path / "cluster", **{f"BATON_CLUSTER_{name}": value})
    assert (process.communicate()[0], process.returncode) == (secret, 0)
    assert not list(tmp_path.iterdir())
