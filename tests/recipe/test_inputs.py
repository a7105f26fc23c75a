from rlkit.jobs.alarms import MONITORS
from rlkit.recipe.inputs import ALARMS


def test_a_recipe_may_name_every_monitor_and_no_other():
    assert sorted(ALARMS) == sorted(MONITORS)
