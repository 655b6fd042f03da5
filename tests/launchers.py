"""Commands that start train.py as several ranks on 127.0.0.1."""

import socket
import sys

from harness import ROOT

ENGINES = "fixtures/scripts/engines"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def ranks(count, *shared_imports):
    """As torchrun does, without the seconds that it takes to import."""
    return (sys.executable, str(ROOT / ENGINES / "launch.py"), str(count), "train.py", *shared_imports)


def torchrun(count, *flags):
    meeting = ("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}")
    return (sys.executable, "-m", "torch.distributed.run", *meeting, f"--nproc-per-node={count}", *flags, "train.py")
