# Several GPUs with DDP: each holds the whole model, gradient and optimizer.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2  # or pass --num_processes
mixed_precision: "no"  # the recipe's `bf16` decides
