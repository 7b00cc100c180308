# A two-layer GPT-2 trained from scratch on the shipped text. Run from the repository's root; needs no hub.
model_name_or_path: examples/assets/tiny-causal
train_file: examples/assets/lighthouse.txt
block_size: 32

output_dir: outputs/tiny-causal
use_cpu: true
per_device_train_batch_size: 4
learning_rate: 3e-3
max_steps: 20
logging_steps: 5
do_eval: true
save_strategy: no
report_to: none
