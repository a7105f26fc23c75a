# ZeRO-3 with weights and optimizer state in CPU memory. DeepSpeed compiles its CPU Adam on first use.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2  # or pass --num_processes
mixed_precision: "no"  # the recipe's `bf16` decides
deepspeed_config:  # accumulation and clipping come from the recipe
  deepspeed_multinode_launcher: standard
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  offload_optimizer_device: cpu
  offload_param_device: cpu
