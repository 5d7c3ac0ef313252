"""Training on several processes (ranks). `mpiexec` starts them; MPI or NCCL carries tensors."""

from miniflow.distributed.collectives import *
from miniflow.distributed.group import *
from miniflow.distributed.transport import *
