# The lab, with completions of 2 to 32 tokens, where the longest are wrong.
model_name_or_path: ./outputs/lab_sft  # `rlkit train lab_sft` makes it

task: digits
dataset_train_split: train[16000:]  # prompts that the warm start has not seen
reward_funcs: [lab.py:right]
max_completion_length: 32
max_eval_samples: 1000

algorithm: grpo
beta: 0.04  # GRPO's
learning_rate: 2e-3  # falls to 0 over the run
warmup_steps: 5  # Adam's first steps are large, and can wreck a tiny model
num_generations: 8
per_device_train_batch_size: 256  # 32 prompts a step. With fewer, the seeds differ much more
per_device_eval_batch_size: 1000
max_steps: 32
save_strategy: "no"
