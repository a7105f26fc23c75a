# Make distilgpt2 continue reviews positively, with GRPO and a sentiment classifier. A few minutes on a CPU.
model_name_or_path: distilbert/distilgpt2
use_peft: true
lora_r: 16
lora_target_modules: all-linear

task: reviews
reward_model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
reward_model_label: POSITIVE
max_completion_length: 16

algorithm: grpo
beta: 0.1  # keeps the text readable: with 0 the model learns to repeat one phrase
learning_rate: 2e-3
lr_scheduler_type: constant
num_generations: 4
per_device_train_batch_size: 16
per_device_eval_batch_size: 50
max_steps: 25
save_total_limit: 1
