"""A LoRA setting that would have no effect is refused, except to open a stored run that has it."""

import pytest
import yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rlkit.common.errors import InputError
from rlkit.recipe.inputs import prepare
from rlkit.recipe.model_checks import check_new_run
from rlkit.recipe.recipe import load_recipe
from tests.kit.commands import rlkit, write_recipe


@pytest.fixture
def adapter(tmp_path, tiny_llama):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_llama), LoraConfig(r=4, task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path / "adapter")
    return str(tmp_path / "adapter")


def test_a_saved_adapter_cannot_train_all_weights(tmp_path, adapter):
    with pytest.raises(InputError, match=r"line \d+: `use_peft: false`.*saved adapter.*`rlkit export`"):
        prepare(load_recipe(write_recipe(tmp_path, adapter, use_peft=False)))


def test_the_run_of_a_saved_adapter_can_be_repeated_from_its_own_recipe(tmp_path, adapter):
    assert rlkit("train", write_recipe(tmp_path, adapter, max_steps=1)) == 0
    assert rlkit("train", tmp_path / "run" / "recipe.yaml", "--output_dir", tmp_path / "again") == 0


def test_a_new_run_does_not_inherit_a_stored_runs_misspelt_layer(tmp_path, tiny_llama):
    stored, typo = tmp_path / "run" / "recipe.yaml", {"lora_target_modules": ["q_proj", "v_prj"]}
    assert rlkit("train", write_recipe(tmp_path, tiny_llama, use_peft=True, lora_target_modules=["q_proj"])) == 0
    stored.write_text(yaml.safe_dump(yaml.safe_load(stored.read_text()) | typo))
    prepared = prepare(load_recipe(stored))
    with pytest.raises(InputError, match="`v_prj`"):
        check_new_run(prepared.config, prepared.recipe)
