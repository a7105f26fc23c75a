# Two CPU processes with DDP, to try a distributed run without a GPU.
# MULTI_CPU would need MPI. With MULTI_GPU, rlkit turns `use_cpu` on where there is no GPU; elsewhere pass --use_cpu.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
