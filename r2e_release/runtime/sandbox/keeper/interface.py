"""The `eth0` of a sandbox with a network of its own. It has an address and no route, so nothing leaves."""

from __future__ import annotations

import contextlib
from pathlib import Path

from r2e_release.runtime.sandbox.keeper import netlink
from r2e_release.runtime.sandbox.root.root_plan import ADDRESS

_INDEX = 100
#: The first that the kernel has a module for serves.
_KINDS = (b"dummy", b"veth", b"bridge")
#: As Docker sets them, but for the last: an IPv6 address would come seconds later, and differ each time.
_SETTINGS = {
    "ipv4/ip_unprivileged_port_start": b"0",
    "ipv4/ping_group_range": b"0 0",
    "ipv6/conf/default/disable_ipv6": b"1",
}


def add_interface() -> None:
    """Where the kernel can make none, loopback gets the address."""
    netlink.set_up(netlink.LOOPBACK)
    for name, value in _SETTINGS.items():
        with contextlib.suppress(OSError):
            Path("/proc/sys/net", name).write_bytes(value)
    is_made = any(netlink.add_link(_INDEX, b"eth0", kind) for kind in _KINDS)
    netlink.add_address(_INDEX if is_made else netlink.LOOPBACK, ADDRESS)
