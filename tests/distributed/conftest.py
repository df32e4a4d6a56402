"""Fixtures for jobs on several nodes."""

import os
import shutil
import subprocess

import pytest

HOSTS = ("a", "b")


@pytest.fixture
def network(need):
    """A bridge in a third namespace, which also hosts the rendezvous store. Yields a command prefix.

    The hosts "a" and "b" have 10.77.0.1 and 10.77.0.2 on their eth0.
    """
    need(os.geteuid() == 0 and shutil.which("ip"), "needs root and iproute2, for network namespaces")
    names = {host: f"dtrain-{os.getpid()}-{host}" for host in (*HOSTS, "hub")}

    def ip(host, line):
        subprocess.run(["ip", "-n", names[host], *line.split()], check=True)

    try:
        for host, name in names.items():
            need(subprocess.run(["ip", "netns", "add", name]).returncode == 0, "needs network namespaces")
            ip(host, "link set lo up")
        for line in ("link add br0 type bridge", "addr add 10.77.0.9/24 dev br0", "link set br0 up"):
            ip("hub", line)
        for number, host in enumerate(HOSTS, 1):
            ip("hub", f"link add to-{host} type veth peer name eth0 netns {names[host]}")
            ip("hub", f"link set to-{host} master br0 up")
            ip(host, f"addr add 10.77.0.{number}/24 dev eth0")
            ip(host, "link set eth0 up")
        yield lambda host: ["ip", "netns", "exec", names[host]]
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name])
