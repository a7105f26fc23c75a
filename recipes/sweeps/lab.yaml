# The three switches against GRPO, on a tiny model that it trains first. Minutes on a CPU, and no download.
first: lab_sft
base: lab_lengths
set: {eval_steps: 16}
arms:
  grpo: {}  # sequence, keep, loss
  control: {seed_offset: 1000000}  # GRPO again, under other random numbers
  token: {loss_aggregation: token}
  drop: {zero_variance: drop}
  kl_in_reward: {kl_placement: reward}
seeds: 8
metric: right
margin: 0.02
