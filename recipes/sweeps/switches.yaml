# The three switches, one at a time, against GRPO. Twenty short runs on a CPU.
base: keywords
output_dir: outputs/switches
seeds: [1, 2, 3, 4, 5]
set:
  eval_steps: 4
arms:
  grpo: {}  # sequence, keep, loss
  token: {loss_aggregation: token}
  refill: {zero_variance: refill}
  kl_in_reward: {kl_placement: reward}
