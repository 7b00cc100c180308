# Two processes on one machine's CPUs, talking through gloo. The training config must set `use_cpu: true`.
#
#   accelerate launch --config_file configs/accelerate/cpu-2-ranks.yaml -m trainguard run configs/tiny-causal.yaml
#
# MULTI_GPU is what makes accelerate start several processes: without MPI, MULTI_CPU starts only one.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
mixed_precision: "no"
use_cpu: false
