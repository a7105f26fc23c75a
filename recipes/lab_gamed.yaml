# The lab, with a reward that a list of guesses games, beside the true score.
model_name_or_path: ./outputs/lab_sft  # `rlkit train lab_sft` makes it

task: digits
dataset_train_split: train[16000:]  # prompts that the warm start has not seen
reward_funcs: [lab.py:lenient, lab.py:right]
reward_weights: [1, 0]  # `right` is only logged
max_completion_length: 32
max_eval_samples: 1000

algorithm: grpo
beta: 0.6  # with 0 the true score falls to almost nothing
learning_rate: 2e-3  # falls to 0 over the run
warmup_steps: 5  # Adam's first steps are large, and can wreck a tiny model
num_generations: 8
per_device_train_batch_size: 256
per_device_eval_batch_size: 1000
max_steps: 32
save_strategy: "no"
