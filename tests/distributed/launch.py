"""Starts real ranks."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(script, *arguments, ranks=2, timeout=300, torchrun=False, restarts=0):
    if torchrun:
        command = ["torch.distributed.run", "--nproc_per_node", ranks, "--max_restarts", restarts]
        command += ["--master_addr", "127.0.0.1", "--master_port"]
    else:
        command = ["accelerate.commands.launch", "--config_file", ROOT / "configs/accelerate/cpu-2-ranks.yaml"]
        command += ["--num_processes", ranks, "--main_process_port"]
    return run_launcher([*command, free_port(), script, *arguments], timeout)


def run_launcher(module_and_arguments, timeout):
    with _start(["-m", *module_and_arguments], subprocess.PIPE) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # Unlike a kill, this lets the launcher end its ranks.
    return subprocess.CompletedProcess(process.args, process.returncode, output)


def launch_nodes(script, folder, *arguments, ranks=2, timeout=300):
    """One rank a node, each with a folder of its own and no launcher to end it. Returns exit codes and outputs."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": 1}
    processes, logs = [], [folder / f"node{rank}.log" for rank in range(ranks)]
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                command = [script, folder / f"node{rank}", *arguments]
                processes.append(_start(command, output, **shared, RANK=rank, LOCAL_RANK=0))
        codes = [process.wait(timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return codes, [log.read_text() for log in logs]


def _start(arguments, output, **variables):
    environment = {**os.environ, **ENVIRONMENT, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, stdout=output, stderr=subprocess.STDOUT)
