# LoRA that learns to answer briefly, for `trl grpo`. Run it from the repository's root, where the reward is imported.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
datasets:
  - path: json
    data_files: examples/assets/keeper-prompts.jsonl
reward_funcs: [examples.rewards.brevity]
num_generations: 4
max_completion_length: 32

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]

output_dir: outputs/smollm2-grpo-lora
per_device_train_batch_size: 8
learning_rate: 2.0e-3
max_steps: 16
bf16: false
logging_steps: 4
save_strategy: "no"
report_to: none
