# One GPU. `rlkit train RECIPE` does the same without accelerate.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no"  # the recipe's `bf16` decides
