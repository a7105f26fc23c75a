# DAPO's additions to GRPO, one on top of the other, on GSM8K. For GPUs.
# On AIME, with a 32B model and one seed, the DAPO paper reports 30, 36, 38, 41, 42 and 50 for these six arms.
base: gsm8k_dapo
output_dir: outputs/dapo_ladder
seeds: [1, 2, 3, 4, 5]
set:  # the dapo preset with each of its additions taken out
  loss_aggregation: sequence
  zero_variance: keep
  epsilon_high: 0.2
  overlong_buffer: 0
arms:
  grpo: {}
  overlong_filtering: &filtering {mask_truncated_completions: true}
  clip_higher: &higher {<<: *filtering, epsilon_high: 0.28}
  soft_overlong: &soft {<<: *higher, overlong_buffer: 102}
  token_loss: &token {<<: *soft, loss_aggregation: token}
  dynamic_sampling: {<<: *token, zero_variance: refill}
