# A two-layer BERT trained from scratch on the shipped text. Run from the repository's root; needs no hub.
model_name_or_path: examples/assets/tiny-masked
tokenizer_name: examples/assets/tiny-causal
train_file: examples/assets/lighthouse.txt
line_by_line: true
max_seq_length: 64
mlm_probability: 0.15

output_dir: outputs/tiny-masked
use_cpu: true
per_device_train_batch_size: 4
learning_rate: 3e-3
max_steps: 20
logging_steps: 5
do_eval: true
save_strategy: no
report_to: none
