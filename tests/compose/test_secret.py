"""`python -m baton.with_secret`, as each container's entry point runs it."""

import os
import subprocess
import sys

import pytest


def start(file, shown="BATON_CLUSTER_SECRET", **variables):
    show = "sh", "-c", f'printf %s "${shown}"'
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


def test_the_url_of_nats_comes_from_its_file_unless_one_is_given(tmp_path, capfd):
    def outcome(**variables):
        variables["NATS_URL_FILE"] = str(tmp_path / "url")
        process = start(tmp_path / "cluster", "BATON_NATS_SERVER", **variables)
        return process.communicate()[0], process.returncode

    assert outcome() == ("", 1)
    assert f"cannot read {tmp_path}/url" in capfd.readouterr().err
    (tmp_path / "url").write_text("nats://token@nats:4222\n")
    assert outcome() == ("nats://token@nats:4222", 0)
    assert outcome(BATON_NATS_SERVER="nats://mine") == ("nats://mine", 0)
    assert outcome(BATON_NATS_SERVER="") == ("", 0)
