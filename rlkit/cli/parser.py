"""The commands and their flags."""

import argparse

OVERRIDES = "Any recipe key can follow as `--key value`, and wins over the file."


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

    recipes = command("recipes", "List the bundled recipes, or print or copy one.", overrides=False)
    recipes.add_argument("name", metavar="NAME", nargs="?", help="the recipe to print")
    recipes.add_argument("destination", metavar="DESTINATION", nargs="?", help="a file or folder to copy it to")
    return parser
