"""Train under the guard, from the same file that `trainguard check` reads. `trainguard run CONFIG` does the same.

python examples/train.py configs/tiny-causal.yaml [--set KEY=VALUE] [--collator module:name] [--dialect NAME]
"""

import sys

from trainguard.training.train_config import main

if __name__ == "__main__":
    sys.exit(main())
