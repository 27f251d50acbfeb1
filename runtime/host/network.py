"""Network addresses, and the plumbing that Baton's own sockets share."""

import errno
import ipaddress
import resource
import socket
import sys
from contextlib import suppress

from baton.runtime.errors import SetupError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::", "")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def interface_of(host: str) -> str | None:
    import psutil  # Imported here, because few processes need it.

    addresses = {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    if any(address.startswith("127.") for address in addresses):
        addresses.add("127.0.0.1")  # Loopback serves all of 127/8, but lists only this address.
    for name, assigned in psutil.net_if_addrs().items():
        if addresses & {entry.address.partition("%")[0] for entry in assigned}:
            return name
    return None


def describe_address(host: str) -> str:
    """Describes a local address for an error, as in "10.0.0.5 on eth0"."""
    return f"{host} on {interface_of(host) or 'no interface'}"


def listen(host: str, port: int, port_flag: str, host_flag: str = "--host") -> socket.socket:
    """Returns a listening socket, or raises a `SetupError` that names the flag to change."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        where = join_address(host, port)
        if error.errno == errno.EADDRINUSE:
            remedy = f"stop what holds it, or choose another {port_flag}"
            problem = f"{where} is already in use; {remedy}"
        elif error.errno == errno.EACCES:
            problem = f"this user may not listen on {where}; choose a {port_flag} above 1023"
        else:
            problem = f"cannot listen on {where}; {host_flag} must be an address of this machine"
        raise SetupError(problem) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def receive_into(connection: socket.socket, into: memoryview) -> memoryview:
    """Fills all of `into`, and returns it."""
    rest = into
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the peer closed the connection")
        rest = rest[count:]
    return into


def raise_open_file_limit(count: int = sys.maxsize) -> None:
    """Each connection takes a file descriptor, and the usual soft limit is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        with suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
