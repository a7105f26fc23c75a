# The lab, with a process reward for each running total, beside the reward for the answer.
model_name_or_path: ./outputs/lab_sft  # `rlkit train lab_sft` makes it

task: digits
dataset_train_split: train[16000:]  # prompts that the warm start has not seen
reward_funcs: [lab.py:right]
step_reward_funcs: [lab.py:totals]
step_separator: ","
max_completion_length: 32
max_eval_samples: 1000

algorithm: grpo
beta: 0.04
learning_rate: 2e-3  # falls to 0 over the run
warmup_steps: 5  # Adam's first steps are large, and can wreck a tiny model
num_generations: 8
per_device_train_batch_size: 256
per_device_eval_batch_size: 1000
max_steps: 32
save_strategy: "no"
