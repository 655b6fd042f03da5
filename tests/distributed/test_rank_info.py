import pytest

from rewriter.distributed.rank_info import find
from rewriter.errors import DetrainError

TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "node", "MASTER_PORT": "29500"}
SRUN = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_JOB_ID": "7"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        (TORCHRUN, (2, 4, True)),
        ({**TORCHRUN, "LOCAL_WORLD_SIZE": "2"}, (2, 4, False)),
        ({**TORCHRUN, "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}, (2, 4, True)),
        (SRUN, (1, 8, False)),
        (MPIRUN, (1, 2, True)),
        ({**SRUN, **TORCHRUN}, (2, 4, True)),
        ({**SRUN, "RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None),  # A batch script that does not use srun.
        ({**SRUN, "SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "4000"}, None),  # `srun --pty bash`
        ({**SRUN, "SLURM_PROCID": "0", "SLURM_STEP_ID": "4294967290", "SLURM_PTY_PORT": "4000"}, None),  # `salloc`
        ({**SRUN, "SLURM_STEP_ID": "1", "SLURM_PTY_PORT": "4000"}, (1, 8, False)),  # `srun` in that shell
        ({**SRUN, **TORCHRUN, "SLURM_PTY_PORT": "4000"}, (2, 4, True)),
        ({"RANK": "8"}, None),  # That of a low-rank adapter, say.
    ],
)
def test_the_seat_is_read_from_the_launchers_variables(environment, expected):
    rank_info = find(environment)
    assert (rank_info and (rank_info.rank, rank_info.ranks, rank_info.local)) == expected


def test_ranks_of_one_launch_agree_on_its_name_and_launches_differ():
    assert find(TORCHRUN).launch == find({**TORCHRUN, "RANK": "0", "TORCHELASTIC_RESTART_COUNT": "1"}).launch
    assert find(TORCHRUN).launch != find({**TORCHRUN, "MASTER_PORT": "29501"}).launch
    assert find(SRUN).launch != find({**SRUN, "SLURM_STEP_ID": "1"}).launch


def test_a_rank_beyond_the_last_is_refused():
    with pytest.raises(DetrainError, match="RANK is 4, but WORLD_SIZE is 4"):
        find({**TORCHRUN, "RANK": "4"})
