"""The commands and their flags."""

import argparse

OVERRIDES = "Any recipe key can follow as `--key value`, and wins over the file. `rlkit keys` lists them."


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rlkit", description="Reinforcement learning for small language models.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, overrides: bool = True) -> argparse.ArgumentParser:
        epilog = OVERRIDES if overrides else None
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.set_defaults(takes_overrides=overrides)
        return sub

    def on_recipe(name: str, summary: str) -> argparse.ArgumentParser:
        sub = command(name, summary)
        sub.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a name from `rlkit recipes`")
        return sub

    train = on_recipe("train", "Train a recipe, or go on with its unfinished run.")
    train.add_argument("--overwrite", action="store_true", help="replace the run that output_dir holds")

    check = on_recipe("check", "Validate a recipe and its data, without loading weights.")
    check.add_argument("--json", action="store_true", help="print every setting and every prompt as JSON")

    check.add_argument("--num_processes", type=positive, default=1, metavar="N", help="check the batch for N processes")

    score = command("eval", "Score a model on held-out prompts, or two of them and their paired difference.")
    score.add_argument("targets", metavar="TARGET", nargs="+", help="a run, a checkpoint, a recipe or a model's name")
    score.add_argument("--k", type=positive, default=4, help="samples per prompt, for mean@k and pass@k (default 4)")
    score.add_argument("--output", metavar="FOLDER", help="where the scores and answers go (default: evaluations/)")
    score.add_argument("--json", action="store_true", help="print the scores as JSON")

    sweep = command("sweep", "Train every arm of a sweep with every seed, and compare the arms.")
    sweep.add_argument("sweep", metavar="SWEEP", help="a YAML file, or a name from `rlkit recipes`")
    sweep.add_argument("--jobs", type=positive, metavar="N", help="runs at a time (default: one a GPU, or up to 4)")
    sweep.add_argument("--gpus", metavar="IDS", help="the GPUs to share out, such as 0,1,2,3 (default: all)")
    sweep.add_argument("--accelerate_config", "--accelerate-config", metavar="FILE", help="launch each run with it")
    sweep.add_argument("--shard", metavar="I/N", default="0/1", help="do only share I of N, counted from 0")
    sweep.add_argument("--overwrite", action="store_true", help="delete the runs that are out of date, and redo them")
    sweep.add_argument("--gradients", action="store_true", help="train nothing: compare the arms' gradients")
    sweep.add_argument("--checkpoint", metavar="FOLDER", help="with --gradients, the weights to start from")

    report = command("report", "Write report.html and its figures, for runs or a sweep.", overrides=False)
    report.add_argument("folders", metavar="FOLDER", nargs="+", help="runs, or one sweep")
    report.add_argument("--output", metavar="FOLDER", help="where to write (default: the one FOLDER, else report/)")

    export = command("export", "Write a run's model as one whole model, for plain transformers.", overrides=False)
    export.add_argument("run", metavar="RUN", help="a run's folder, or one of its checkpoints")
    export.add_argument("folder", metavar="FOLDER", help="where to write the model, its tokenizer and its card")
    precisions = ["float32", "bfloat16", "float16"]
    export.add_argument("--dtype", choices=precisions, default="float32", help="16 bits can round a small update away")
    export.add_argument("--overwrite", action="store_true", help="replace the export that FOLDER holds")

    doctor = on_recipe("doctor", "Draw a few rollouts, and name what would spoil the run. Exits with 1 on a problem.")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")

    plan = on_recipe("plan", "Estimate memory and cost on given GPUs, from the model's config alone.")
    plan.add_argument("--gpus", type=positive, default=1, metavar="N", help="how many (default 1)")
    plan.add_argument("--gpu-memory", "--gpu_memory", type=float, default=80, metavar="GB", help="of each (default 80)")
    plan.add_argument("--cpu", action="store_true", help="estimate for one CPU process instead")
    plan.add_argument("--prompt_length", type=positive, metavar="TOKENS", help="default: max_prompt_length, or 256")
    plan.add_argument("--run", metavar="FOLDER", help="a run whose timings to project GPU-hours from")
    plan.add_argument("--json", action="store_true", help="print the plan as JSON")

    recipes = command("recipes", "List the bundled recipes, or print or copy one.", overrides=False)
    recipes.add_argument("name", metavar="NAME", nargs="?", help="the recipe to print")
    recipes.add_argument("destination", metavar="DESTINATION", nargs="?", help="a file or folder to copy it to")

    keys = command("keys", "List the recipe keys, each with its default and its meaning.", overrides=False)
    keys.add_argument("word", metavar="WORD", nargs="?", help="find the keys with this in their name, also TRL's")
    return parser
