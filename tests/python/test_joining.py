"""Ranks find each other under every launcher, and without one."""

import contextlib
import datetime
import os
import re
import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest

import tilewire as tw
from jobs import Job, launched, output_of, run, started
from reference import play_rounds

RANK = Path(__file__).with_name("one_rank.py")


def assert_all_ranks_spoke(output, size):
    assert sorted(re.findall(r"I am rank (\d+) of (\d+)", output)) == [
        (str(rank), str(size)) for rank in range(size)
    ], output


def test_without_a_launcher_the_world_is_one_rank():
    assert_all_ranks_spoke(run([sys.executable, RANK]), 1)


def test_four_jobs_at_once_under_tilewire_run_keep_apart():
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(started(launched(3, RANK, 100 * job))) for job in range(4)]
        for job in jobs:
            assert_all_ranks_spoke(output_of(job), 3)


def test_ranks_join_under_torchrun(torch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    output = run([*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", RANK])
    assert_all_ranks_spoke(output, 2)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
def test_ranks_join_under_mpirun():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3]
    assert_all_ranks_spoke(
        run([*mpirun, sys.executable, RANK], OMPI_MCA_oob_tcp_if_include="lo"), 3
    )


def by_hand(job, rank):
    return {"TILEWIRE_RANK": rank, "TILEWIRE_SIZE": 2, "TILEWIRE_TOKEN": f"{os.getpid()}-{job}"}


def slurm(job, rank):
    return {
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_STEP_ID": job,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank,
        "SLURM_NTASKS": 2,
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_STEP_NUM_NODES": 1,
    }


def slurm_in_a_container(job, rank):
    return {"RANK": 0, "WORLD_SIZE": 1, **slurm(job, rank)}


def hydra(_, rank):
    return {"PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": 2}


# Only its proxy process tells one job of Hydra's from another, and here that is the test itself.
@pytest.mark.parametrize(
    ("variables", "jobs"), [(by_hand, 2), (slurm, 2), (slurm_in_a_container, 1), (hydra, 1)]
)
def test_ranks_join_by_a_launchers_variables(variables, jobs):
    with contextlib.ExitStack() as stack:
        ranks = [
            (
                rank,
                stack.enter_context(started([sys.executable, RANK, job], **variables(job, rank))),
            )
            for rank in range(2)
            for job in range(jobs)
        ]
        for rank, process in ranks:
            assert output_of(process) == f"I am rank {rank} of 2\n"


def test_ranks_join_through_gloos_all_gather(torch, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist = torch.distributed

    def all_gather(sent):
        parts = [None] * 3
        dist.all_gather_object(parts, sent)
        return parts

    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), 3)
        minute = datetime.timedelta(minutes=1)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3, timeout=minute)
        with tw.init(rank=rank, size=3, all_gather=all_gather) as comm:
            play_rounds(comm)
            return comm.rank, comm.size

    with Job(3, body) as job:
        assert job.results() == [(0, 3), (1, 3), (2, 3)]


@pytest.mark.ranks(1)
def test_threads_of_one_process_join_by_a_unique_id(comm):
    unique_id = tw.unique_id()
    finished = []

    def rank_main(rank):
        with tw.init(30, rank=rank, size=3, unique_id=bytearray(unique_id)) as joined:
            play_rounds(joined)
            finished.append((joined.rank, joined.timeout))

    threads = [threading.Thread(target=rank_main, args=(rank,)) for rank in range(3)]
    for thread in threads:
        thread.start()
    play_rounds(comm)
    for thread in threads:
        thread.join()
    assert sorted(finished) == [(0, 30), (1, 30), (2, 30)]


def test_an_error_in_the_callers_all_gather_comes_back_as_it_is():
    with pytest.raises(ZeroDivisionError):
        tw.init(rank=0, size=2, all_gather=lambda _: 1 / 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"timeout": 0}, "timeout is 0, but must be a positive number"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"timeout": "60"}, "timeout must be a number of seconds, not str"),
        ({"rank": 0, "size": 1}, "rank and size need unique_id or all_gather"),
        ({"unique_id": bytes(128)}, "need rank and size"),
        ({"rank": 0, "size": 1, "unique_id": b"short"}, "unique_id has 5 bytes, not 128"),
        ({"rank": 0, "size": 1, "unique_id": "text"}, "unique_id must be bytes, not str"),
        ({"rank": 2, "size": 2, "unique_id": tw.unique_id()}, "rank"),
        ({"rank": 0, "size": 1, "unique_id": tw.unique_id(), "all_gather": list}, "choose one"),
        ({"rank": 0, "size": 2, "all_gather": 5}, "all_gather must be callable"),
        ({"rank": 0, "size": 2, "all_gather": lambda _: None}, "must return a list of bytes"),
        ({"rank": 0, "size": 2, "all_gather": lambda sent: [sent]}, "1 items, but size is 2"),
        ({"rank": 0, "size": 2, "all_gather": lambda sent: [sent, b""]}, "item 1 .* has 0 bytes"),
    ],
)
def test_bad_ways_to_join_are_refused_with_the_cause(options, cause):
    with pytest.raises(tw.InvalidArgument, match=f"init: .*{cause}"):
        tw.init(**options)


def test_an_infinite_timeout_is_a_very_long_one():
    with tw.init(timeout=float("inf")) as comm:
        assert comm.timeout > 86400 * 365
