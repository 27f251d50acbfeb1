"""What locks vLLM's or llama.cpp's server locks Baton's."""

import os
from pathlib import Path

import pytest

from baton.runtime.errors import SettingsError
from baton.runtime.settings.commands import COMMAND_SETTINGS, ServeSettings
from baton.runtime.settings.sources import load_settings
from support.processes import serving


def keys_of(environ, command="serve", **flags):
    return load_settings(COMMAND_SETTINGS[command], flags, environ).api_key


def test_serve_requires_vllms_key_and_says_so_without_showing_it(tiny_model):
    variables = os.environ | {"VLLM_API_KEY": "hunter2"}
    with serving(tiny_model, "--engine=mock", "--prefill=0", env=variables) as (process, http):
        assert http.get("/v1/models").status_code == 401
        assert http.get("/v1/models", headers={"authorization": "Bearer hunter2"}).is_success
        assert "VLLM_API_KEY" in process.log
        assert "hunter2" not in process.log


@pytest.mark.parametrize("command", ["serve", "frontend", "status"])
def test_each_variable_gives_keys(command, tmp_path):
    (file := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfd\r\n\r\n# not a key\r\ne \r\n")
    variables = {"VLLM_API_KEY": "a", "LLAMA_API_KEY": "b,c", "LLAMA_ARG_API_KEY_FILE": str(file)}
    found = [keys_of({name: value}, command) for name, value in variables.items()]
    assert found == [("a",), ("b", "c"), ("d", "e")]
    assert keys_of(variables, command) == tuple("abcde")


def test_batons_own_settings_win_and_an_empty_variable_is_unset(tmp_path):
    (file := tmp_path / "baton.toml").write_text('api_key = "file"')
    theirs = {"VLLM_API_KEY": "theirs"}
    assert keys_of(theirs, api_key=["flag"]) == ("flag",)
    assert keys_of(theirs | {"BATON_API_KEY": "variable"}) == ("variable",)
    assert keys_of(theirs, config=file) == ("file",)
    assert keys_of({"VLLM_API_KEY": ""}) == keys_of(theirs, "run") == ()


def test_a_variable_that_cannot_secure_the_api_as_meant_is_refused(tmp_path):
    (comments := tmp_path / "keys").write_text("# none yet\n")
    for name, value in [
        ("VLLM_API_KEY", "hunter,2"),
        ("VLLM_API_KEY", " "),
        ("LLAMA_API_KEY", ","),
        ("LLAMA_ARG_API_KEY_FILE", comments),
        ("LLAMA_ARG_API_KEY_FILE", tmp_path / "absent"),
    ]:
        with pytest.raises(SettingsError, match=name) as refusal:
            keys_of({name: str(value)})
        assert "hunter" not in str(refusal.value)


def test_llama_servers_certificate_turns_on_https_unless_baton_has_its_own():
    variables = {"LLAMA_ARG_SSL_CERT_FILE": "cert.pem", "LLAMA_ARG_SSL_KEY_FILE": "key.pem"}
    theirs = load_settings(ServeSettings, {}, variables)
    assert (theirs.ssl_certfile, theirs.ssl_keyfile) == (Path("cert.pem"), Path("key.pem"))
    own = load_settings(ServeSettings, {"ssl_certfile": "both.pem"}, variables)
    assert (own.ssl_certfile, own.ssl_keyfile) == (Path("both.pem"), None)
