# Teach SmolLM2-135M to pick the largest of three numbers. A few minutes on a laptop's CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear

task: largest
use_chat_template: false  # in its chat format this model rambles
reward_funcs: [accuracy]
max_completion_length: 3  # two digits and what follows them

algorithm: grpo
zero_variance: drop  # over half the groups are flat, and then cost only their sampling
beta: 0.06
min_p: 0.02  # a very unlikely token gets a huge KL estimate, whose gradient would swamp its step
entropy_coef: 0.05  # keeps the model exploring, which `min_p` alone would end
learning_rate: 4e-4  # falls to 0 over the run
num_generations: 8
per_device_train_batch_size: 64  # 8 prompts a step; with 4, some seeds learn to pick one position
per_device_eval_batch_size: 50
max_steps: 24
save_steps: 8
save_total_limit: 1
