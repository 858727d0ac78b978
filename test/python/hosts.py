"""Hosts made of network namespaces, joined by a bridge that reaches nothing else."""

import contextlib
import ctypes
import os
import subprocess
from dataclasses import dataclass

CLONE_NEWNET = 0x40000000
SWITCH_ADDRESS = "10.77.0.254"


class Unavailable(Exception):
    pass


def _run(line):
    subprocess.run(line.split(), check=True, capture_output=True, text=True)


@dataclass(frozen=True)
class Hosts:
    prefix: str

    def enter(self, host):
        """Moves this thread, and those it starts, to a host or to "switch"."""
        with open(f"/run/netns/{self.prefix}-{host}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns")
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"

    def cut(self, host):
        """Drops the host's packets without telling it."""
        _run(f"ip -n {self.prefix}-switch link set port{host} nomaster")

    def mend(self, host):
        _run(f"ip -n {self.prefix}-switch link set port{host} master hub")


def _add_host(hosts, host, bytes_per_second):
    name, switch = f"{hosts.prefix}-{host}", f"{hosts.prefix}-switch"
    _run(f"ip -n {switch} link add port{host} up type veth peer name eth0 netns {name}")
    _run(f"ip -n {name} address add 10.77.0.{host + 1}/24 dev eth0")
    _run(f"ip -n {name} link set eth0 up")
    _run(f"ip -n {name} link set lo up")
    hosts.mend(host)
    if bytes_per_second:
        limit = f"root tbf rate {bytes_per_second:.0f}bps burst 64kb latency 400ms"
        _run(f"tc -n {name} qdisc add dev eth0 {limit}")
        _run(f"tc -n {switch} qdisc add dev port{host} {limit}")


@contextlib.contextmanager
def make_hosts(count, bytes_per_second=None):
    """Each host has one link, limited in both directions. Raises Unavailable without root."""
    hosts = Hosts(f"reshard{os.getpid()}")
    switch = f"{hosts.prefix}-switch"
    with contextlib.ExitStack() as cleanup:
        try:
            for name in [switch, *(f"{hosts.prefix}-{host}" for host in range(count))]:
                _run(f"ip netns add {name}")
                cleanup.callback(_run, f"ip netns delete {name}")
            # Left to itself, a bridge borrows a port's address, and hears that port when it is cut.
            _run(f"ip -n {switch} link add hub up address 02:00:00:00:00:fe type bridge")
            _run(f"ip -n {switch} address add {SWITCH_ADDRESS}/24 dev hub")
            _run(f"ip -n {switch} link set lo up")
            for host in range(count):
                _add_host(hosts, host, bytes_per_second)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", error)
            raise Unavailable(f"cannot make network namespaces: {reason}") from None
        yield hosts
