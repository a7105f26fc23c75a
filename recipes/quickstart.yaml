# Teach SmolLM2-135M to pick the largest of three numbers. A few minutes on a laptop's CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear

task: largest  # sent as bare text: in its chat format this model rambles
reward_funcs: [accuracy]
max_completion_length: 3  # two digits and what follows them

algorithm: grpo
zero_variance: drop  # half the groups are flat at the start and nearly all at the end, and then cost only their sampling
learning_rate: 3e-4
lr_scheduler_type: constant
num_generations: 4
per_device_train_batch_size: 16  # 4 prompts a step
per_device_eval_batch_size: 50
max_steps: 40
save_steps: 10
save_total_limit: 1
