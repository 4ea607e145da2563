"""Where the peers' ranks listen for each other."""

from __future__ import annotations

import functools
import socket

from adaptrain._bootstrap.addresses import is_loopback, local_addresses
from adaptrain._settings import Settings
from adaptrain.launch._bench.protocol import Address


def own_address(across_hosts: bool) -> tuple[str, str]:
    """The address that adaptrain would try first, and its interface."""
    interfaces = Settings.from_environment().interfaces if across_hosts else ()
    for address, interface in local_addresses().items():
        if is_loopback(address) != across_hosts and (not interfaces or interface in interfaces):
            return address, interface
    raise ConnectionError(f"{socket.gethostname()} has no interface that a peer could use")


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def reserve_port(across_hosts: bool) -> Address:
    """For a library that must be told its port. The same one each time."""
    address, port = _placeholder(across_hosts).getsockname()[:2]
    return address, port


@functools.cache
def _placeholder(across_hosts: bool) -> socket.socket:
    """Bound but not listening: the kernel gives the port to nobody else, yet gRPC can take it."""
    address, _ = own_address(across_hosts)
    placeholder = socket.socket(family_of(address))
    placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    placeholder.bind((address, 0))
    return placeholder
