# The arms of `lab_kl` along `beta`. benchmarks/switches.py compares their curves at equal KL.
first: lab_sft
base: lab_gamed
set:
  learning_rate: 4e-3  # which `loss` and `reward` chose in `lab_kl`. The control chose 2e-3
  eval_strategy: "no"
arms:
  loss_0.15: {beta: 0.15}
  loss_0.3: {beta: 0.3}
  loss_0.6: {beta: 0.6}
  loss_1.2: {beta: 1.2}
  control_0.15: {beta: 0.15, seed_offset: 1000000, learning_rate: 2e-3}
  control_0.3: {beta: 0.3, seed_offset: 1000000, learning_rate: 2e-3}
  control_0.6: {beta: 0.6, seed_offset: 1000000, learning_rate: 2e-3}
  control_1.2: {beta: 1.2, seed_offset: 1000000, learning_rate: 2e-3}
  reward_0.15: {beta: 0.15, kl_placement: reward}
  reward_0.3: {beta: 0.3, kl_placement: reward}
  reward_0.6: {beta: 0.6, kl_placement: reward}
  reward_1.2: {beta: 1.2, kl_placement: reward}
seeds: [101, 102, 103, 104, 105]
metric: right
margin: 0.02
