# ZeRO-1: the optimizer state is sharded.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2  # or pass --num_processes
mixed_precision: "no"  # the recipe's `bf16` decides
deepspeed_config:  # accumulation and clipping come from the recipe
  deepspeed_multinode_launcher: standard
  zero_stage: 1
