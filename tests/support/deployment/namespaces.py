"""Stand-ins for containers: Linux namespaces on a bridge, made without Docker and without root.

The bridge has a network namespace of its own, so nothing changes on this machine's network.
Each set of namespaces lives as long as a pipe from this process, and so cannot outlast it.
"""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from support.waiting import wait_for

_TOOLS_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
_SUBNET = "172.30.0"
_ALL = "--net", "--uts", "--ipc", "--mount", "--pid"
_LOOPBACKS = "0100007F", f"{'0' * 24}01000000"  # As /proc/net writes them.
# Programs come from this machine, with the interpreter and the checkout wherever they are.
_SHARED = {"bin", "dev", "lib", "lib64", "sbin", "tmp", "usr"} | {
    Path(path).resolve().parts[1] for path in (sys.prefix, sys.executable, __file__)
}


def require_namespaces():
    for tool in "unshare", "nsenter", "ip":
        if not shutil.which(tool, path=_TOOLS_PATH):
            pytest.skip(f"{tool} is not on PATH; it comes with util-linux or iproute2")
    trial = (
        "ip link add name bridge0 type bridge; ip link add type veth; mount -t sysfs sysfs /sys; "
        "unshare --map-user=1 true"
    )
    unshare = "unshare", "--map-root-user", *_ALL, "--fork", "--mount-proc"
    result = _run(*unshare, "sh", "-ec", trial)
    if result.returncode:
        pytest.skip(f"namespaces cannot be made here: {result.stderr.strip()}")


def _run(*command):
    return subprocess.run(command, capture_output=True, text=True, env={"PATH": _TOOLS_PATH})


def check(*command):
    result = _run(*command)
    assert result.returncode == 0, result


def enter(pid, *kinds):
    nsenter = shutil.which("nsenter", path=_TOOLS_PATH)
    return [nsenter, f"--target={pid}", "--user", "--preserve-credentials", *kinds]


@contextmanager
def _keep_namespaces(unshare, steps, has_own_pids=True):
    """Run `steps` in new namespaces, and keep those. Yields the pid of a process in them."""
    script = "\n".join([*(shlex.join(map(str, step)) for step in steps), "echo", "exec cat"])
    command = [*unshare, *["--pid", "--fork"] * has_own_pids, "sh", "-ec", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # Leaving closes the pipe. That ends `cat`, the first process, and the kernel ends the rest.
    with subprocess.Popen(command, env={"PATH": _TOOLS_PATH}, **pipes) as popen:
        assert popen.stdout.readline(), f"this failed:\n{script}"
        (first,) = psutil.Process(popen.pid).children()
        yield first.pid


class Host:
    """One container's namespaces."""

    def __init__(self, pid, name, address, root, user_pid=None):
        self.pid, self.name, self.address, self.root = pid, name, address, root
        self.user_pid = user_pid  # Of a process whose user namespace every command joins.

    def command(self, arguments, user, environment):
        """A command to run `arguments` here, as `user` (uid[:gid]) and without capabilities."""
        if self.user_pid:
            become = [*enter(self.user_pid), f"--root={self.root}", f"--wd={self.root}"]
        else:
            become = [*_as_user(user), f"--root={self.root}"]
        variables = (f"{name}={value}" for name, value in environment.items())
        return [*enter(self.pid, *_ALL), *become, "/usr/bin/env", "-i", *variables, *arguments]

    def open_ports(self):
        """The TCP ports on which it listens beyond its own loopback."""
        tables = (Path(f"/proc/{self.pid}/net", name) for name in ("tcp", "tcp6"))
        rows = (row.split() for t in tables if t.exists() for row in t.read_text().splitlines())
        listening = (row[1].split(":") for row in rows if row[3] == "0A")
        return {int(port, 16) for address, port in listening if address not in _LOOPBACKS}


def _as_user(user):
    uid, _, gid = user.partition(":")
    unshare = shutil.which("unshare", path=_TOOLS_PATH)
    return [unshare, f"--map-user={uid}", f"--map-group={gid or 0}"]


class Network(ExitStack):
    """Hosts that know each other by name. `folder` needs a short path, as it holds sockets."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._num_hosts = folder, 0
        self._hosts_file = folder / "hosts"
        self._hosts_file.write_text("127.0.0.1 localhost\n")

    def __enter__(self):
        steps = [
            ["ip", "link", "add", "name", "bridge0", "up", "type", "bridge"],
            ["ip", "address", "add", f"{_SUBNET}.1/24", "dev", "bridge0"],
        ]
        self._pid = self.enter_context(
            _keep_namespaces(["unshare", "--map-root-user", "--net"], steps)
        )
        return self

    def add_host(self, names, mounts, beside=None):
        """The first name is its own. `mounts` has, by path, the arguments of `mount` to fill it.

        It shares the processes, IPC, /dev/shm and user of the host `beside`, if there is one.
        """
        name, self._num_hosts = names[0], self._num_hosts + 1
        address, root = f"{_SUBNET}.{self._num_hosts + 1}", self._folder / name
        with self._hosts_file.open("a") as hosts:
            hosts.write(f"{address} {' '.join(names)}\n")
        outside = enter(self._pid, "--net")
        steps = [["hostname", name], *self._make_root(root, mounts, beside)]
        if beside:
            unshare = [*enter(beside.pid, *_ALL), "unshare", "--net", "--uts", "--mount"]
        else:
            unshare = [*outside, "unshare", *_ALL]
        pid = self.enter_context(_keep_namespaces(unshare, steps, has_own_pids=not beside))
        link = "name", f"veth{self._num_hosts}", "master", "bridge0", "up"
        check(
            *outside, "ip", "link", "add", *link, "type", "veth", "peer", "eth0", "netns", f"{pid}"
        )
        for step in (
            "link set lo up",
            "link set eth0 up",
            f"address add {address}/24 dev eth0",
            f"route add default via {_SUBNET}.1",
        ):
            check(*enter(pid, "--net"), "ip", *step.split())
        return Host(pid, name, address, root, beside and beside.user_pid)

    def share_user(self, host, user):
        """Docker's containers have one user namespace, and may read each other's memory only so."""
        host.user_pid = self.enter_context(
            _keep_namespaces([*enter(self._pid), *_as_user(user)], [])
        )

    def _make_root(self, root, mounts, beside):
        """Yields the commands. The root is a tmpfs, so deleting `folder` cannot follow a mount."""
        root.mkdir()
        yield "mount", "-t", "tmpfs", "tmpfs", root
        assert not _SHARED & {Path(target).parts[1] for target in mounts}, "it would be made here"
        shared = {f"/{top}": ["--rbind", f"/{top}"] for top in _SHARED if Path("/", top).exists()}
        own = {
            "/proc": ["-t", "proc", "proc"],
            "/sys": ["-t", "sysfs", "sysfs"],
            "/dev/shm": ["-t", "tmpfs", "-o", "size=64m", "shm"],  # Docker's default.
        }
        if beside:
            own["/dev/shm"] = ["--bind", beside.root / "dev/shm"]
        for target, source in (shared | own | mounts).items():
            yield "mkdir", "-p", f"{root}{target}"
            yield "mount", *source, f"{root}{target}"
        yield "mkdir", "-p", root / "etc"
        yield "cp", "/etc/ld.so.cache", root / "etc"
        yield "ln", "-s", self._hosts_file, root / "etc/hosts"

    def publish(self, port, host, target_port):
        """A client of localhost:`port`, whose calls reach `host` from the bridge, as in Docker."""
        transport = httpx.HTTPTransport(uds=str(self.relay(port, host, target_port)))
        client = httpx.Client(base_url=f"http://localhost:{port}", transport=transport, timeout=60)
        return self.enter_context(client)

    def relay(self, port, host, target_port):
        """Starts a relay to a host's port, and returns the Unix socket on which it listens."""
        socket_file = self._folder / f"{port}.socket"
        relay = sys.executable, "-P", Path(__file__).with_name("relay.py")
        within = enter(self._pid, "--net", "--pid")
        popen = subprocess.Popen([*within, *relay, socket_file, host.address, str(target_port)])
        self.callback(end, popen)
        wait_for(socket_file.exists)
        return socket_file


def end(popen):
    """End a command that runs within namespaces, where `nsenter` is only its parent."""
    if popen.poll() is None:
        for child in psutil.Process(popen.pid).children():
            child.kill()
    popen.wait()
