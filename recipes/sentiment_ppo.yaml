# Make distilgpt2 continue reviews positively, with PPO and a sentiment classifier. Up to ten minutes on a CPU.
model_name_or_path: distilbert/distilgpt2
use_peft: true
lora_r: 16
lora_target_modules: all-linear

task: reviews
reward_model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
reward_model_label: POSITIVE
max_completion_length: 16

algorithm: ppo
beta: 0.03  # summed over 16 tokens, against a reward between 0 and 1
learning_rate: 7e-4
value_learning_rate: 3e-4  # GPT-2's hidden states are large, and a higher rate makes the value head swing
value_warmup_steps: 8  # four rollouts in which only the critic learns
lam: 0.8
lr_scheduler_type: constant
num_generations: 1  # the critic is the baseline
num_iterations: 2
per_device_train_batch_size: 16
per_device_eval_batch_size: 50
max_steps: 48  # 24 rollouts
save_total_limit: 1
