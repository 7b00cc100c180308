# Data parallelism on one machine. Pass --num_processes for another number of GPUs.
#
#   accelerate launch --config_file configs/accelerate/multi-gpu.yaml -m trainguard run configs/distilgpt2.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
machine_rank: 0
gpu_ids: all
mixed_precision: bf16
use_cpu: false
