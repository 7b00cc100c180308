# LoRA on a few preferences, for `trl dpo`. `trainguard check` downloads only the model's config and tokenizer.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: json
    data_files: examples/assets/keeper-preferences.jsonl
max_length: 128
beta: 0.1

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]

output_dir: outputs/smollm2-dpo-lora
per_device_train_batch_size: 2
learning_rate: 1.0e-5
num_train_epochs: 1
bf16: false
logging_steps: 1
save_strategy: "no"
report_to: none
