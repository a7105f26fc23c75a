# Do process rewards help? Both ways to give their credit, beside the answer's reward alone, each at its best.
first: lab_sft
base: lab_steps
set: {eval_steps: 16}
arms:
  outcome: {step_reward_funcs: null}
  control: {step_reward_funcs: null, seed_offset: 1000000}
  to_go: {step_credit: to_go}
  own: {step_credit: own}
tune:
  learning_rate: [1e-3, 2e-3, 4e-3, 8e-3]
tuning_seeds: 3
seeds: 8
max_seeds: 32
metric: right
margin: 0.02
