base: my.yaml
output_dir: sweep
seeds: 2
set: {max_steps: 2, save_strategy: "no", eval_strategy: "no"}
arms:
  loss: {kl_placement: loss}
  reward: {}
