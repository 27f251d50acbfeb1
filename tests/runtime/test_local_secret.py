"""The secret that is made for a user's services."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.runtime.errors import SetupError
from baton.runtime.host.local_secret import existing_local_secret, local_secret


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "state/baton/cluster-secret"


def test_services_that_start_at_once_get_one_secret_that_no_other_user_can_read(file):
    file.parent.mkdir(parents=True)
    file.parent.chmod(0o777)
    assert existing_local_secret() is None
    with ThreadPoolExecutor(8) as threads:
        (secret,) = set(threads.map(lambda _: local_secret(), range(8)))
    assert secret == existing_local_secret() == file.read_text()
    assert len(bytes.fromhex(secret)) == 32
    assert [path.stat().st_mode & 0o777 for path in (file, file.parent)] == [0o600, 0o700]
    assert list(file.parent.iterdir()) == [file]


def test_with_no_home_to_write_it_is_kept_in_a_private_temporary_folder(file, tmp_path):
    (tmp_path / "state").write_text("not a folder")
    secret = local_secret()
    (kept,) = tmp_path.glob("*/cluster-secret")
    assert secret == local_secret() == existing_local_secret() == kept.read_text()
    assert kept.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(("text", "mode"), [("ab" * 32, 0o644), ("", 0o600), ("ab" * 8, 0o600)])
def test_one_that_others_could_have_read_or_that_is_cut_short_is_not_used(file, text, mode):
    local_secret()
    file.write_text(text)
    file.chmod(mode)
    assert text != local_secret() == local_secret()


def test_another_users_folders_are_not_used_and_the_remedy_is_named(file, monkeypatch):
    local_secret()
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert existing_local_secret() is None
    with pytest.raises(SetupError, match=r"belongs to another user.*--cluster-secret"):
        local_secret()
