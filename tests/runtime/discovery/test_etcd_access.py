"""Connecting to etcd: endpoints, passwords and certificates."""

import asyncio
import shutil
import socket
import subprocess
from contextlib import aclosing
from unittest.mock import patch

import pytest
from aetcd import rpc as pb

from baton.runtime.discovery import protocol
from baton.runtime.errors import BatonError, SetupError
from baton.runtime.rpc.client import open_channel
from baton.runtime.settings.cluster import DiscoverySection
from baton.wiring.connections import open_discovery
from support.in_process import etcd_discovery
from support.inputs.cards import worker_card
from support.programs.servers import Etcd, free_ports
from support.waiting import PATIENCE_S, until

ONE, TWO = worker_card("one"), worker_card("two", "prefill")
ANN = {"username": "ann", "password": "sesame"}


async def setup_error(*endpoints, **options):
    """The error of a single attempt to connect and register."""
    no_retries = patch("baton.runtime.discovery.etcd._STARTUP_TIMEOUT_S", 0)
    with no_retries, pytest.raises(SetupError) as caught:
        async with etcd_discovery(endpoints, **options) as discovery, discovery.register(ONE):
            pass
    (line,) = str(caught.value).splitlines()
    assert "sesame" not in line
    return line


async def members(discovery):
    async with aclosing(discovery.watch()) as changes:
        return await anext(changes)


async def require_password(etcd, permission=pb.Permission.READWRITE):
    """Ann gets `permission` on Baton's keys and nothing else."""
    keys = pb.Permission(permType=permission, key=b"/baton/workers/", range_end=b"/baton/workers0")
    async with open_channel(f"127.0.0.1:{etcd.port}") as channel:
        auth = pb.AuthStub(channel)
        for user in "root", "ann":
            await auth.RoleAdd(pb.AuthRoleAddRequest(name=user), wait_for_ready=True)
            await auth.UserAdd(pb.AuthUserAddRequest(name=user, password="sesame"))
            await auth.UserGrantRole(pb.AuthUserGrantRoleRequest(user=user, role=user))
        await auth.RoleGrantPermission(pb.AuthRoleGrantPermissionRequest(name="ann", perm=keys))
        await auth.AuthEnable(pb.AuthEnableRequest())


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """Self-signed: `server`, `client` and `stranger`, each a .crt and a .key."""
    if not shutil.which("openssl"):
        pytest.skip("there is no openssl to make certificates with")
    folder = tmp_path_factory.mktemp("pems")
    for name in "server", "client", "stranger":
        for command in (
            f"openssl ecparam -genkey -noout -name prime256v1 -out {name}.key",
            f"openssl req -x509 -key {name}.key -out {name}.crt -days 2 -subj /CN={name} "
            "-addext subjectAltName=IP:127.0.0.1",
        ):
            subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def tls_etcd(pems, *flags):
    return Etcd("--cert-file", pems / "server.crt", "--key-file", pems / "server.key", *flags)


async def test_unreachable_endpoints_are_named(caplog):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        endpoints = [f"127.0.0.1:{port}" for port in (*free_ports(1), mute.getsockname()[1])]
        line = await setup_error(*endpoints)
    assert f"cannot reach etcd at {', '.join(endpoints)}" in line
    assert "--etcd-endpoints" in line
    assert not caplog.text


@pytest.mark.parametrize(
    ("endpoints", "options", "advice"),
    [
        (["127.0.0.1"], {}, "is not host:port"),
        (["127.0.0.1:port"], {}, "is not host:port"),
        (["ftp://127.0.0.1:1"], {}, "is not host:port"),
        (["http://ann:sesame@127.0.0.1:1"], {}, "takes no credentials"),
        (["127.0.0.1:1"], {"username": "ann"}, "--etcd-password"),
    ],
)
async def test_malformed_settings_are_refused(endpoints, options, advice):
    assert advice in await setup_error(*endpoints, **options)


async def test_unusable_certificate_files_are_named(pems):
    cert, wrong_key = pems / "client.crt", pems / "stranger.key"
    for files, advice in [
        ({"ca_file": pems / "missing"}, "cannot read --etcd-ca-file"),
        ({"ca_file": wrong_key}, "give a PEM certificate"),
        ({"cert_file": cert}, "give both"),
        ({"cert_file": cert, "key_file": wrong_key}, "its unencrypted key"),
    ]:
        assert advice in await setup_error("127.0.0.1:1", **files)
    assert "write https://" in await setup_error("http://127.0.0.1:1", ca_file=cert)


async def test_the_flags_name_the_backend_and_its_files(pems):
    files = {"etcd_cert_file": pems / "client.crt", "etcd_key_file": pems / "stranger.key"}
    for own, advice in [
        ({"discovery_backend": "etcd"}, "--discovery-backend etcd needs --etcd-endpoints"),
        (files | {"etcd_endpoints": "127.0.0.1:1"}, "its unencrypted key"),
    ]:
        with pytest.raises(BatonError, match=advice):
            async with open_discovery(DiscoverySection(**own)):
                pass


async def test_an_etcd_that_starts_a_moment_later_is_waited_for(monkeypatch):
    monkeypatch.setattr("baton.runtime.discovery.etcd._STARTUP_TIMEOUT_S", PATIENCE_S)
    with Etcd() as etcd:
        async with etcd_discovery([etcd.endpoint]):
            pass  # An etcd that is killed while it first sets itself up may never serve again.
        etcd.stop()
        asyncio.get_running_loop().call_later(0.1, etcd.start)
        async with etcd_discovery([etcd.endpoint]) as discovery:
            assert await members(discovery) == {}


async def test_a_wrong_password_or_a_missing_permission_is_refused():
    with Etcd("--bcrypt-cost=4") as etcd:
        await require_password(etcd, pb.Permission.READ)
        for login, reason in [
            ({}, "user name is empty"),
            (ANN | {"password": "not-sesame"}, "invalid user ID or password"),
            (ANN, "permission denied"),
        ]:
            line = await setup_error(etcd.endpoint, **login)
            assert all(part in line for part in (etcd.endpoint, reason, "--etcd-password"))


async def test_a_password_outlives_restarts(monkeypatch):
    monkeypatch.setattr(protocol, "LEASE_S", 1)
    with Etcd("--bcrypt-cost=4") as etcd:
        await require_password(etcd)
        async with (
            etcd_discovery([etcd.endpoint], **ANN) as discovery,
            discovery.register(ONE),
        ):
            for empty in False, True:
                etcd.stop()
                etcd.start(empty=empty)
                assert await until(lambda: members(discovery)) == {"one": ONE}


async def test_an_expired_token_is_replaced_without_a_warning(pems, caplog, monkeypatch):
    monkeypatch.setattr(protocol, "LEASE_S", 2)
    jwt = f"--auth-token=jwt,priv-key={pems / 'server.key'},sign-method=ES256,ttl=1s"
    with Etcd("--bcrypt-cost=4", jwt) as etcd:
        await require_password(etcd)
        async with (
            etcd_discovery([etcd.endpoint], **ANN) as discovery,
            discovery.register(ONE),
            aclosing(discovery.watch()) as changes,
        ):
            await anext(changes)
            await asyncio.sleep(2.5)
            async with discovery.register(TWO):
                assert await anext(changes) == {"one": ONE, "two": TWO}
    assert not caplog.text


async def test_tls_trusts_only_the_given_authority(pems):
    with tls_etcd(pems) as etcd:
        async with etcd_discovery(
            [f"127.0.0.1:{etcd.port}"], ca_file=pems / "server.crt"
        ) as discovery:
            assert await members(discovery) == {}
        line = await setup_error(etcd.endpoint, ca_file=pems / "stranger.crt")
        assert "not signed by an authority that we trust" in line


async def test_mutual_tls_needs_the_right_certificate(pems):
    def files(name):
        certificate = {"cert_file": pems / f"{name}.crt", "key_file": pems / f"{name}.key"}
        return certificate | {"ca_file": pems / "server.crt"}

    with tls_etcd(pems, "--client-cert-auth", "--trusted-ca-file", pems / "client.crt") as etcd:
        async with (
            etcd_discovery([etcd.endpoint], **files("client")) as discovery,
            discovery.register(ONE),
        ):
            assert await members(discovery) == {"one": ONE}
        line = await setup_error(etcd.endpoint, **files("stranger"))
        assert "--etcd-cert-file" in line
