# Does it pay to drop or refill flat groups? Each at its best, where most groups are flat.
first: lab_sft
base: lab_flat
arms:
  keep: {}
  control: {seed_offset: 1000000}
  drop: {zero_variance: drop}
  refill: {zero_variance: refill}
tune:
  learning_rate: [1e-3, 2e-3, 4e-3, 8e-3]
tuning_seeds: 3
seeds: 8
max_seeds: 32
metric: right
margin: 0.02
