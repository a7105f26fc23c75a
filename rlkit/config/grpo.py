"""TRL's GRPO settings with rlkit's switches."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import trl
from transformers.utils import is_torch_tf32_available

from rlkit.common.declarations import described
from rlkit.common.errors import InputError
from rlkit.common.secrets import conceal, reveal
from rlkit.config import launch, validation
from rlkit.config.presets import DEFAULTS, LOSS_TYPES, PRESETS
from rlkit.config.provenance import Provenance
from rlkit.config.refusals import refuse_generation_kwargs, refuse_unsupported
from rlkit.objective.surrogates import SURROGATES
from rlkit.usercode.methods import OFFERED, Method, as_method, check_method, named_by

# Marks a setting as left out, for the preset or the machine to fill. None of them is None afterwards.
UNSET: Any = None
DEFAULT_ESTIMATORS = {"reward": "k1", "loss": "k3"}
CISPO_CAP = 5.0
NO_TF32 = "`tf32` has no effect: it needs an Ampere GPU or a newer one."


@dataclass
class GRPOConfig(Provenance, trl.GRPOConfig):
    """Takes every argument of `trl.GRPOConfig`; those that rlkit does not offer raise an error that names them."""

    algorithm: str | None = described(
        None,
        "A preset, which fills only the keys that you leave out. The defaults on this page are those without one.",
        topic="The objective",
    )

    loss_aggregation: str = described(UNSET, "How the tokens' losses are averaged. The default is `token`.")
    zero_variance: str = described(
        UNSET, "What happens to a flat group, whose rewards are all equal. The default is `keep`."
    )
    zero_variance_tolerance: float = described(1e-6, "The largest spread of rewards that counts as flat.")
    zero_variance_reward: str | None = described(
        None, "The one reward that decides whether a group is flat, in place of the sum."
    )
    max_refill_rounds: int = described(10, "The most further prompts that `refill` tries, in rollouts' worth.")
    skip_solved: float | None = described(
        None,
        "Pass over a prompt once its group's mean score is this high. A value up to 1 needs scores up to 1: see "
        "`success_reward`. 0 turns it off.",
    )
    kl_placement: str = described(UNSET, "Where the KL term acts. The default is `loss`.")
    kl_estimator: str = described(UNSET, "The default is `k1` in the reward, and `k3` in the loss.")
    kl_target: float | None = described(None, "Adapt `beta` toward this KL per completion.")
    kl_horizon: float | None = described(
        None,
        "The completions over which `beta` adapts. The default is those of five rollouts, which moves it by at most "
        "4 percent a rollout.",
    )
    ref_model_name_or_path: str | None = described(
        None, "A model or a saved adapter to be the reference, in place of the starting policy."
    )
    eval_kl: bool = described(
        False,
        "Score the KL per token to the reference in each evaluation, also with `beta` 0. A sweep turns it on where "
        "that takes no further model.",
    )

    advantage: str = described(
        UNSET, "The baseline that a reward is compared with, or `file.py:function`. The default is `group`."
    )
    gamma: float = described(1.0, "The discount of the `batch` and `gae` advantages.")
    surrogate: str = described(UNSET, "The policy's loss for each token, or `file.py:function`. The default is `clip`.")
    advantage_kwargs: dict | str | None = described(None, "Further arguments for an `advantage` of your own.")
    surrogate_kwargs: dict | str | None = described(None, "Further arguments for a `surrogate` of your own.")

    overlong_buffer: int = described(
        UNSET,
        "A penalty that grows from 0 to 1 over this many tokens before the length limit. The default is 0, for none.",
        topic="Rewards",
    )
    missing_eos_penalty: float | None = described(None, "The cost of having no stop token.")
    reward_clip: float | None = described(None, "Hold the reward within plus and minus this.")
    repetition_penalty_coef: float = described(0.0, "The cost of a completion whose n-grams all repeat.")
    repetition_ngram_size: int = described(3, "The length of those n-grams, in tokens.")

    reward_warning_seconds: float = described(60.0, "Warn of a reward function that has not returned after this long.")
    success_reward: str | None = described(
        None,
        "The reward that says what is right, with a score of 1 or more. It gives greedy accuracy and pass@k. By "
        "default it is `accuracy`.",
    )

    max_turns: int | None = described(
        None, "The most turns of an episode. One that reaches it has stopped, and is not truncated.", topic="Episodes"
    )
    max_turn_length: int | None = described(
        None,
        "The most tokens in a turn. A text environment still answers a turn that was cut off. With tools, a turn that "
        "is cut off before a whole call ends the episode as truncated.",
    )
    max_concurrent_calls: int | None = described(
        None,
        "The episodes on one process whose calls may run at once, with plain functions on threads. By default those "
        "run one after another on the main thread, and 64 async ones overlap.",
    )
    call_timeout: float | None = described(
        120.0, "The seconds that one call of a tool or an environment may take, or null."
    )

    reward_model_label: list[str] | None = described(
        None, "The label to reward, for a model with several. A list has one for each model.", topic="Rewards"
    )
    reward_model_output: str = described("probability", "What a reward model gives for that label.")
    reward_ensemble: str | None = described(
        None,
        "Make all reward models one reward, with one weight. For a list of models in a recipe the default is `mean`.",
    )
    reward_ensemble_std_coef: float = described(1.0, "The multiple of their deviation that `mean_minus_std` subtracts.")
    step_separator: str = described("\n", "The text that ends a step.")
    step_credit: str = described(
        "to_go", "With group advantages, a token gets its step's reward and all later ones, or only its own step's."
    )
    step_reward_weights: list[float] | None = described(
        None, "The weights of `step_reward_funcs`, which are summed step by step."
    )

    stop_token: str | None = described(
        None, "TRL's old key for ending at the model's end token, which a completion always does.", topic="Sampling"
    )
    stop_token_id: list[int] | None = described(None, "One or more ids that end a completion, besides the model's own.")
    rollout_dtype: str | None = described(None, "Sample with a merged copy of the linear layers in this precision.")
    sampling_token_budget: int = described(
        131072,
        "The most tokens in a process's key-value cache. Each row reserves the longest prompt and "
        "`max_completion_length`, and waits until there is room. One row always runs.",
    )
    compile_decoder: bool = described(
        False, "Compile the decoder's step at one fixed shape, so that a GPU can replay it as a graph."
    )
    fast_path: bool = described(
        True, "False turns off the packed pass, rlkit's decoder and the other shortcuts. The update stays the same."
    )

    loss_type: str | None = described(
        None, "TRL's name for a pair of `loss_aggregation` and `surrogate`.", topic="TRL's keys that a preset can fill"
    )
    beta: float = described(UNSET, "The weight of the KL term. The default is 0.")
    scale_rewards: str = described(UNSET, "The deviation that advantages are divided by. The default is `group`.")
    importance_sampling_level: str = described(UNSET, "`sequence` is GSPO's ratio. The default is `token`.")
    epsilon: float = described(UNSET, "How far the clip lets the ratio fall below 1. The default is 0.2.")
    epsilon_high: float = described(
        UNSET,
        "How far the clip lets the ratio rise above 1. The default is `epsilon`. For `cispo` it is the cap itself, "
        "and 5 by default.",
    )
    use_bias_correction_kl: bool = described(UNSET, "Weigh the KL in the loss by the ratio. The default is true.")
    num_iterations: int = described(UNSET, "The passes over each rollout. The default is 1.")
    max_completion_length: int = described(UNSET, "In tokens, with all turns and observations. The default is 512.")
    steps_per_generation: int = described(
        UNSET, "The size of a rollout in micro-batches. It must be whole optimizer steps, and is one by default."
    )
    generation_batch_size: int = described(
        UNSET, "The size of a rollout in completions, in place of `steps_per_generation`."
    )

    disable_dropout: bool = described(
        True,
        "Turn dropout off, so that a token's log-prob is the same in every pass.",
        topic="TRL's keys with another default",
    )
    vllm_importance_sampling_mode: str = described(
        "token_truncate",
        "How the weights that correct for a sampler are bounded. A mask zeroes those that truncation would cap.",
    )
    num_generations_eval: int | None = described(1, "The samples for each held-out prompt.")

    has_critic: ClassVar[bool] = False
    devices_for = ()  # the values that the devices were set up for
    # transformers reads these from JSON on a command line.
    _VALID_DICT_FIELDS: ClassVar = [*trl.GRPOConfig._VALID_DICT_FIELDS, "advantage_kwargs", "surrogate_kwargs"]

    @property
    def compares_rows(self) -> bool:
        """Whether a row's tokens share one advantage, and do not get theirs from the rewards over time."""
        return self.advantage not in ("batch", "gae")

    @property
    def surrogate_function(self) -> Callable[..., Any]:
        return self.surrogate.function if isinstance(self.surrogate, Method) else SURROGATES[self.surrogate]

    def loss_reads(self, name: str) -> bool:
        return name in named_by(self.surrogate_function)

    @property
    def needs_reference(self) -> bool:
        return bool(self.beta) or self.loss_reads("ref") or self.eval_kl

    @property
    def parts(self) -> int:
        """The optimizer steps that one pass over a rollout is cut into."""
        return self.steps_per_generation // self.gradient_accumulation_steps

    @property
    def updates_per_rollout(self) -> int:
        return self.parts * self.num_iterations

    @property
    def prompts_per_rollout(self) -> int:
        return self.generation_batch_size // self.num_generations

    @property
    def load_options(self) -> dict[str, Any]:
        """The arguments of `from_pretrained`."""
        defaults = {"trust_remote_code": self.trust_remote_code, "dtype": "float32", "device_map": None}
        return defaults | reveal(self.model_init_kwargs or {})

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, as_method(name, value) if name in OFFERED else conceal(value, name))

    def __post_init__(self) -> None:
        self.resolve()

    def resolve(self) -> None:
        """Check what the user has chosen, and work out the rest. A trainer does this again, for later assignments."""
        with self.deriving(afresh=True):
            self._spell_out()
            self._resolve()

    def _resolve(self) -> None:
        if reveal(self.deepspeed) is not self.deepspeed:
            raise InputError(
                "`deepspeed` holds a credential, which DeepSpeed would store. Use an environment variable."
            )
        validation.check_values(self)
        refuse_unsupported(self)
        self._split_loss_type()
        self._fill_from(self._preset)
        self._check_critic()
        self._suit_machine()
        self._run_trl_setup()
        launch.check_world(self)
        launch.use_one_gpu(self)
        self._size_rollout(self._preset["parts"])
        self._finish()

    def follow(self, changed: Collection[str]) -> None:
        """Check a trainer's config again after these keys were assigned, and fill in the defaults that they bring."""
        with self.deriving(afresh=False):
            for key, source in (("kl_estimator", "kl_placement"), ("epsilon_high", "surrogate")):
                if source in changed and key not in changed:
                    setattr(self, key, None)
            if "advantage" in changed and "scale_rewards" not in changed and isinstance(self.advantage, Method):
                self.scale_rewards = "none"
            self._spell_out()
            validation.check_values(self)
            self._fill_from(self._preset)
            self._check_critic()
            self._finish()

    def _spell_out(self) -> None:
        validation.read_nones(self)
        for key in OFFERED:  # a pickled config has only a function's name
            setattr(self, key, getattr(self, key))
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        for key in ("stop_token_id", "reward_model_label"):  # one value will do
            if isinstance(getattr(self, key), int | str):
                setattr(self, key, [getattr(self, key)])

    def _check_critic(self) -> None:
        if (self.advantage == "gae") != self.has_critic:
            raise InputError(
                f"`advantage: {self.advantage}` does not go with {type(self).__name__}. `gae` needs a critic, and a "
                "critic needs `gae`: that is `algorithm: ppo` in a recipe, and PPOConfig in Python."
            )

    def _finish(self) -> None:
        if self.kl_target and self.kl_horizon is None:
            self.kl_horizon = 5.0 * self.generation_batch_size
        refuse_generation_kwargs(self.generation_kwargs or {}, self.use_vllm)
        for key in OFFERED:
            check_method(key, getattr(self, key), getattr(self, f"{key}_kwargs"))
        validation.check_batch(self)
        validation.check_combinations(self)

    @property
    def _preset(self) -> dict[str, Any]:
        return DEFAULTS | PRESETS.get(self.algorithm or "", {})

    def _split_loss_type(self) -> None:
        for key, value in LOSS_TYPES.get(self.loss_type or "", {}).items():
            if getattr(self, key) not in (None, value):
                raise InputError(
                    f"`loss_type: {self.loss_type}` means `{key}: {value}`, which disagrees with "
                    f"`{key}: {getattr(self, key)}`. Leave `loss_type` out."
                )
            setattr(self, key, value)

    def _fill_from(self, preset: dict[str, Any]) -> None:
        def fill(key: str, value: Any) -> None:
            if getattr(self, key) is None:
                setattr(self, key, value)

        if isinstance(self.advantage, Method):
            fill("scale_rewards", "none")
        for key in preset.keys() - {"parts", "overlong_share", "epsilon_high"}:
            fill(key, preset[key])
        # For CISPO `epsilon_high` is the cap itself, so a preset's clip width would not do.
        fill("epsilon_high", CISPO_CAP if self.surrogate == "cispo" else preset["epsilon_high"] or self.epsilon)
        fill("kl_estimator", DEFAULT_ESTIMATORS[self.kl_placement])
        fill("max_completion_length", trl.GRPOConfig.max_completion_length)
        fill("overlong_buffer", int(self.max_completion_length * preset["overlong_share"]))
        if self.load_best_model_at_end or self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            fill("metric_for_best_model", "reward")

    def _suit_machine(self) -> None:
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None:
            on_gpu = not self.use_cpu and torch.cuda.is_available()
            self.bf16: bool = on_gpu and not self.fp16 and torch.cuda.is_bf16_supported(including_emulation=False)
        if self.tf32 and not is_torch_tf32_available():
            logging.getLogger("rlkit").warning(NO_TF32)
            self.tf32: bool | None = None
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing: bool = False
        if self.pad_to_multiple_of == "auto":  # TRL pads for cuDNN's attention, which rlkit does not use
            self.pad_to_multiple_of: Any = None
        launch.prepare_deepspeed_on_cpu(self)
        launch.forget_outdated_devices(self)

    def _run_trl_setup(self) -> None:
        """TRL refuses groups of one, and words its size errors without a fix, so it is shown sizes that always pass."""
        sizes = {"num_generations": 2, "num_generations_eval": 1, "steps_per_generation": 2}
        ours = {key: getattr(self, key) for key in [*sizes, "generation_batch_size"]}
        self.__dict__.update(sizes, generation_batch_size=None)
        try:
            super().__post_init__()
        finally:
            self.__dict__.update(ours)

    def _size_rollout(self, parts: int) -> None:
        micro_step = self.per_device_train_batch_size * self.world_size
        if self.generation_batch_size is None:
            self.steps_per_generation = self.steps_per_generation or parts * self.gradient_accumulation_steps
            self.generation_batch_size = self.steps_per_generation * micro_step
        elif self.steps_per_generation is None:
            self.steps_per_generation = self.generation_batch_size // micro_step
