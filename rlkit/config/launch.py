"""Set up and check how a job was launched: its processes, its devices and DeepSpeed."""

import os
from dataclasses import is_dataclass

import torch

from rlkit.common.errors import InputError
from rlkit.config.grpo_keys import GRPOKeys


def _flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


def wants_deepspeed(config: GRPOKeys) -> bool:
    return bool(config.deepspeed) or _flag("ACCELERATE_USE_DEEPSPEED")


def zero_stage(config: GRPOKeys) -> int:
    return config.deepspeed_plugin.zero_stage if config.deepspeed_plugin else 0


def prepare_deepspeed_on_cpu(config: GRPOKeys) -> None:
    """Skip the shared-memory extension, which takes DeepSpeed minutes to compile. Gloo does the same work."""
    if not torch.accelerator.is_available() or (config.use_cpu and wants_deepspeed(config)):
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed guesses, and says so on standard output
    if config.use_cpu and wants_deepspeed(config):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def check_driver() -> None:
    """Refuse to fall back to the CPU beside a GPU that torch cannot use. Counting GPUs takes no CUDA, only a driver."""
    if torch.accelerator.is_available() or not torch.cuda.device_count():
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise InputError(
            f"This machine has a GPU that torch cannot use: {str(error).split('. ')[0]}. Update "
            "the driver, or install a torch that is built for the CUDA version that `nvidia-smi` shows. To run on the "
            "CPU, set `use_cpu: true`."
        ) from error


def forget_outdated_devices(config: GRPOKeys) -> None:
    """transformers caches its set-up of devices, precision and DeepSpeed. Drop that if a key behind it changed."""
    keys = (config.use_cpu, config.bf16, config.fp16, config.deepspeed, config.ddp_backend, config.ddp_timeout)
    # The set-up turns `accelerator_config` into an object, so a mapping or None there was assigned since.
    if config.devices_for != keys or not is_dataclass(config.accelerator_config):
        config.__dict__.pop("_setup_devices", None)
        config.__dict__.pop("hf_deepspeed_config", None)
    config.__dict__.update(devices_for=keys)


def keeps_masters(config: GRPOKeys) -> bool:
    """Whether DeepSpeed sets the weights' precision, and steps float32 copies of its own."""
    return bool(config.deepspeed_plugin) and (zero_stage(config) == 3 or config.mixed_precision != "no")


def use_one_gpu(config: GRPOKeys) -> None:
    """A process that sees several GPUs uses the first. transformers would wrap the model in DataParallel."""
    config._n_gpu = min(config.n_gpu, 1)


def check_world(config: GRPOKeys) -> None:
    """Refuse launches that would otherwise run to the end, as something other than what was asked for."""
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    # For MULTI_CPU without MPI, accelerate sets up a rendezvous and then starts one process.
    alone = _flag("ACCELERATE_USE_CPU") and "MASTER_PORT" in os.environ and config.world_size == 1
    if launched != config.world_size or (alone and "LOCAL_RANK" not in os.environ):
        raise InputError(
            f"This job was launched for several processes, but is in a world of {config.world_size}. On CPUs, launch "
            "with accelerate_configs/two_cpus.yaml: `distributed_type: MULTI_CPU` needs MPI."
        )
    if _flag("ACCELERATE_USE_FSDP"):
        raise InputError("FSDP is not supported. Launch with one of the ZeRO files in accelerate_configs/.")
    if config.deepspeed_plugin:
        _check_masters(config)
    if config.deepspeed_plugin and zero_stage(config) == 3:
        # Without this, saving writes no weights.
        zero = config.deepspeed_plugin.deepspeed_config["zero_optimization"]
        zero["stage3_gather_16bit_weights_on_model_save"] = True


def _check_masters(config: GRPOKeys) -> None:
    """Refuse the DeepSpeed set-ups in which small steps round away."""
    for kind, key in (("bf16", "bf16_master_weights_and_grads"), ("fp16", "fp16_master_weights_and_grads")):
        if config.deepspeed_plugin.deepspeed_config.get(kind, {}).get(key):
            raise InputError(f"DeepSpeed's `{key}` trains in 16 bits, where small steps round away. Leave it out.")
    if config.mixed_precision == "no":
        return
    if zero_stage(config) == 0:
        raise InputError(
            "DeepSpeed at ZeRO stage 0 can save only 16-bit weights, in which small updates round away. Use stage 1, "
            "or launch without DeepSpeed."
        )
    if config.sync_ref_model and config.ref_model_mixup_alpha < 0.5:
        raise InputError(
            "`ref_model_mixup_alpha` below 0.5 makes steps that round away in the reference, which DeepSpeed keeps in "
            "16 bits. Raise it together with `ref_model_sync_steps`, or launch without DeepSpeed."
        )
