"""Guards a LLaMA-Factory run. It takes the place of `llamafactory-cli train`.

python callbacks/llama_factory.py config.yaml [KEY=VALUE ...]
torchrun --nproc-per-node 8 callbacks/llama_factory.py config.yaml
"""

from llamafactory.train.tuner import run_exp

from trainguard import TrainGuardCallback

if __name__ == "__main__":
    run_exp(callbacks=[TrainGuardCallback()])
