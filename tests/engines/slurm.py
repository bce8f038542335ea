"""A Slurm cluster of this one machine, on loopback. A job in the partition `urgent` pre-empts those in `main`."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.processes import free_port, running, wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller}
SlurmdPort={daemon}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
SchedulerParameters=sched_interval=2
{node} NodeAddr=127.0.0.1
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@contextmanager
def running_slurm():
    """Gives a function that runs one of Slurm's commands there."""
    if os.geteuid():
        pytest.skip("Slurm's daemons need root")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        home.chmod(0o755)
        environment = os.environ | {"SLURM_CONF": str(home / "slurm.conf"), "PATH": f"{os.environ['PATH']}:/usr/sbin"}

        def call(*command):
            done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr + "".join(log.read_text() for log in home.glob("*.log"))
            return done.stdout.strip()

        node = " ".join(word for word in call("slurmd", "-C").splitlines()[0].split() if "Memory" not in word)
        ports = {"controller": free_port(), "daemon": free_port()}
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=host, node=node, **ports))
        if int(call("sinfo", "--version").split()[1].partition(".")[0]) > 22:  # these would ask systemd for a group
            (home / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        call("mungekey", "--keyfile", home / "munge.key")
        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = ["munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files]
        stack.enter_context(running(munge, home / "munged.log", env=environment))
        wait_until((home / "munge.socket").exists, 30)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(running([daemon, "-D"], home / f"{daemon}.log", env=environment))
        wait_until(lambda: call("sinfo", "--noheader", "--partition=main", "--format=%t") == "idle", 60)
        try:
            yield call
        finally:
            call("scancel", "--user=root")
            wait_until(lambda: not call("squeue", "--noheader"), 90)
