# A short fine-tune of a real model. `trainguard check` downloads only its config and tokenizer.
model_name_or_path: distilbert/distilgpt2
train_file: examples/assets/lighthouse.txt
block_size: 64

output_dir: outputs/distilgpt2
per_device_train_batch_size: 2
learning_rate: 5e-5
num_train_epochs: 1
logging_steps: 1
save_strategy: no
report_to: none
