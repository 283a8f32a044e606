"""Runs a command beside a Ray cluster of two nodes on this machine, each with a daemon of its own.

python client/two_nodes.py python client/ray_weights.py

By default Ray listens on every interface and probes cloud metadata addresses. So this starts it only in a network
namespace that has nothing but loopback, and with the settings that turn both off. The tests and benchmarks use it too.
"""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

UNSHARE = ["unshare", "--map-root-user", "--net"]
BOOTSTRAP = "ray_bootstrap_config.yaml"  # without it in $HOME, Ray asks which cloud it is on
SETTINGS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
MiB = 1 << 20


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def is_isolated():
    has_settings = SETTINGS.items() <= os.environ.items() and (Path.home() / BOOTSTRAP).exists()
    return has_settings and has_only_loopback()


def bring_loopback_up():
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def why_no_namespace():
    check = "import two_nodes; two_nodes.bring_loopback_up(); assert two_nodes.has_only_loopback(), 'it has others'"
    try:
        done = subprocess.run(
            [*UNSHARE, sys.executable, "-c", check], cwd=Path(__file__).parent, capture_output=True, text=True
        )
    except OSError as error:
        return f"no loopback-only network namespace can be made here ({error})"
    cause = done.stderr.strip().rpartition("\n")[2]
    return f"no loopback-only network namespace can be made here ({cause})" if done.returncode else None


def run_isolated(command, **options):
    """Runs a command that may make `Nodes`, and then stops the daemons that those have started."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, BOOTSTRAP).write_text("cluster_name: two-nodes\n")
        ours = ("IPCMEM_ADDRESS", "RAY_ADDRESS")
        env = {name: value for name, value in os.environ.items() if name not in ours}
        env |= {**SETTINGS, "HOME": home, "RAY_TMPDIR": home}
        try:
            return subprocess.run([*UNSHARE, *command], env=env, **options)
        finally:
            for listener in Path(home).glob("*/ipcmem-*/*.fd"):
                address = str(listener).removesuffix(".fd")
                subprocess.run([sys.executable, "-m", "ipcmem", "stop", "--address", address], capture_output=True)


class Nodes(contextlib.AbstractContextManager):
    """The nodes "a" and "b". Each has a resource of its name, by which to place actors. This process is on "a"."""

    def __init__(self, object_store=150 * MiB, gpus=0, **head):
        if not is_isolated():
            raise RuntimeError("start this program through run_isolated")
        bring_loopback_up()
        from ray.cluster_utils import Cluster

        self.cluster, self.nodes = Cluster(), {}
        self.options = {"object_store_memory": object_store, "num_gpus": gpus, "include_dashboard": False}
        # Ray would take 15 s to notice a dead node.
        self.add("a", **head, _system_config={"health_check_initial_delay_ms": 0, "health_check_period_ms": 300})
        self.add("b")
        os.environ.update(IPCMEM_TMPDIR=str(Path.home() / "a"), RAY_ADDRESS=self.cluster.address)

    def add(self, name, **options):
        """A node's daemon is the user's own, whose socket is under this variable. It starts when it is needed."""
        (runtime := Path.home() / name).mkdir(exist_ok=True)
        options = {**self.options, "resources": {name: 100}, "env_vars": {"IPCMEM_TMPDIR": str(runtime)}, **options}
        self.nodes[name] = self.cluster.add_node(**options)

    def kill(self, name):
        self.cluster.remove_node(self.nodes.pop(name), allow_graceful=False)

    def address(self, name):
        """Of that node's daemon."""
        return f"ipc://{Path.home() / name}/ipcmem-{os.geteuid()}/ctl"

    def __exit__(self, *exception):
        import ray

        ray.shutdown()
        self.cluster.shutdown()


def main(command):
    if not command or command[0].startswith("-"):
        print(__doc__)
        return 0 if command in (["-h"], ["--help"]) else 2
    if not is_isolated():
        return why_no_namespace() or run_isolated([sys.executable, __file__, *command]).returncode
    with Nodes(gpus=int(os.path.exists("/dev/nvidiactl"))):
        return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
