"""Run one function in every process of a job, on GPUs or CPUs."""

import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .. import compat
from ..errors import InputError
from .signals import handle_stop_signals


@dataclass(frozen=True)
class _Job:
    main: Callable[[], object]
    on_gpus: bool
    process_count: int  # on each machine
    machine_count: int
    machine_rank: int
    url: str


def launch(
    main: Callable[[], object],
    device: torch.device,
    processes: int = 1,
    machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
) -> None:
    """Call ``main`` in each of this machine's ``processes``: one for each GPU, on CUDA.

    Args:
        url: the rendezvous address, such as ``tcp://first-machine:29500``.
    """
    if processes * machines <= 1:
        main()
        return
    on_gpus = device.type == "cuda"
    if on_gpus and torch.cuda.device_count() < processes:
        raise InputError(f"--num-gpus is {processes}, but torch finds {torch.cuda.device_count()}")
    if url == "auto":
        if machines > 1:
            raise InputError("a job on several machines needs the address of the first: --dist-url")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    job = _Job(main, on_gpus, processes, machines, machine_rank, url)
    workers = torch.multiprocessing.spawn(_run_worker, (job,), processes, join=False)

    def forward_signal(signal_number: int, _: object) -> None:
        for worker in workers.processes:
            if worker.is_alive():
                os.kill(worker.pid, signal_number)

    try:
        with handle_stop_signals(forward_signal):
            while not workers.join():
                pass
    except torch.multiprocessing.ProcessExitedException as error:
        if error.exit_code > 128:  # the worker saved a checkpoint after a signal
            sys.exit(error.exit_code)
        sys.exit(f"error: {error}")  # the worker has printed the cause


def _run_worker(local_rank: int, job: _Job) -> None:
    if job.on_gpus:
        torch.cuda.set_device(local_rank)
    else:
        torch.set_num_threads(max(torch.get_num_threads() // job.process_count, 1))
    dist.init_process_group(
        "nccl" if job.on_gpus else "gloo",
        job.url,
        world_size=job.process_count * job.machine_count,
        rank=job.machine_rank * job.process_count + local_rank,
    )
    compat.set_local_process_group(job.process_count)
    try:
        job.main()
    except SystemExit as error:
        if isinstance(error.code, int) and error.code > 128:  # all workers stop after a signal
            dist.destroy_process_group()  # or gloo's threads may abort the process as it exits
        raise
    dist.destroy_process_group()
