# Process rewards: SmolLM2-135M works out two-step sums, and each line is checked. Runs on a CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 16
lora_target_modules: all-linear

task: arithmetic
use_chat_template: false  # the prompt is worked examples, for the model to continue
reward_funcs: [accuracy]
step_reward_funcs: [arithmetic_steps.py:toward_the_answer]  # the built-in `arithmetic_steps` pays any true equation
step_credit: own
max_completion_length: 29  # two equations and the answer: the model would go on to invent questions
temperature: 0.7
max_eval_samples: 100

algorithm: grpo
zero_variance: drop  # a flat group then costs only its sampling
learning_rate: 2e-4
lr_scheduler_type: constant
num_generations: 4
per_device_train_batch_size: 16
per_device_eval_batch_size: 50
max_steps: 30
save_total_limit: 1
