# PPO and GSPO against GRPO, each as its preset, with equal batches. Fifteen short runs on a CPU.
base: keywords
output_dir: outputs/algorithms
seeds: [1, 2, 3, 4, 5]
set:
  steps_per_generation: 1
  num_iterations: 2  # with one update per rollout, GSPO's ratio could not act
  max_steps: 12
  eval_steps: 6
arms:
  grpo: {algorithm: grpo}
  gspo: {algorithm: gspo}
  ppo: {algorithm: ppo}
