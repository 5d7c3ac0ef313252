"""Starts ranks that talk through shared memory and the loopback interface only."""

import os
import shutil
import sysconfig

import pytest

import miniflow as flow

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (flow.distributed.is_available() and MPIEXEC), reason="needs the mpi extra"
)


def mpiexec(ranks):
    return [MPIEXEC, "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", str(ranks)]


def environment(**variables):
    local = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    local |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET_PLUGIN": "none"}
    return os.environ | local | {"OMP_NUM_THREADS": "", "MPIEXEC_TIMEOUT": "170"} | variables
