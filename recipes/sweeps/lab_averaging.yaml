# Does the averaging matter? Each kind at its best, where lengths vary tenfold and the longest answers are wrong.
first: lab_sft
base: lab_lengths
set: {eval_steps: 16}
arms:
  sequence: {}
  control: {seed_offset: 1000000}
  token: {loss_aggregation: token}
  constant: {loss_aggregation: constant}
  prompt: {loss_aggregation: prompt}
tune:
  learning_rate: [1e-3, 2e-3, 4e-3, 8e-3]
tuning_seeds: 3
seeds: 8
max_seeds: 32
metric: right
margin: 0.02
