"""Starts ranks that talk through shared memory and the loopback interface only."""

import functools
import os
import shutil
import subprocess
import sysconfig

import pytest

import miniflow as flow

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (flow.distributed.is_available() and MPIEXEC), reason="needs the mpi extra"
)


@functools.cache
def is_open_mpi():
    version = subprocess.run([MPIEXEC, "--version"], capture_output=True, text=True).stdout
    return "Open MPI" in version or "OpenRTE" in version


def mpiexec(ranks):
    if is_open_mpi():
        # Unasked, it refuses more ranks than cores, pins each to one, and does not run as root.
        options = ["--host", f"localhost:{ranks}", "--bind-to", "none", "--allow-run-as-root"]
        return [MPIEXEC, *options, "-n", str(ranks)]
    return [MPIEXEC, "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", str(ranks)]


def environment(**variables):
    local = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    local |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"}
    local |= {"OMPI_MCA_oob_tcp_if_include": "lo"}
    local |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none"}
    return os.environ | local | {"OMP_NUM_THREADS": "", "MPIEXEC_TIMEOUT": "170"} | variables
