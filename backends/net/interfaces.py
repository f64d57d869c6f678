"""This host's network interfaces, from the C library's `getifaddrs`."""

from __future__ import annotations

import ctypes
import ipaddress
import os
import socket
from typing import Any

_ADDRESS_AT = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}  # Its start and size within a `sockaddr`.


class _InterfaceAddress(ctypes.Structure):
    """The beginning of a `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("sockaddr", ctypes.c_void_p),
    )


def _address_in(sockaddr: int | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    if not sockaddr:
        return None
    family: Any = ctypes.c_ushort.from_address(sockaddr).value
    if family not in _ADDRESS_AT:
        return None
    start, size = _ADDRESS_AT[family]
    return ipaddress.ip_address(ctypes.string_at(sockaddr + start, size))


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface, IPv4 first, less link-local IPv6."""
    libc = ctypes.CDLL(None, use_errno=True)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    found: dict[str, list[str]] = {}
    try:
        place = first.value
        while place:
            entry = _InterfaceAddress.from_address(place)
            addresses = found.setdefault(os.fsdecode(entry.name), [])
            address = _address_in(entry.sockaddr)
            if address is not None and not (address.version == 6 and address.is_link_local):
                addresses.append(str(address))
            place = entry.next
    finally:
        libc.freeifaddrs(first)
    return {name: sorted(addresses, key=lambda each: ":" in each) for name, addresses in found.items()}
