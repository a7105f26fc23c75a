# Does it matter where the KL is? Each placement at its best true score, under a reward that can be gamed.
first: lab_sft
base: lab_gamed
set: {eval_steps: 16}
arms:
  loss: {}
  control: {seed_offset: 1000000}
  reward: {kl_placement: reward}
tune:
  learning_rate: [1e-3, 2e-3, 4e-3, 8e-3]
  beta: [0.15, 0.3, 0.6, 1.2]
tuning_seeds: 2
seeds: 8
max_seeds: 32
metric: right
margin: 0.02
