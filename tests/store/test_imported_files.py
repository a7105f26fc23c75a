"""The code's fingerprints cover the user's files that are imported at any time, and no library's."""

from rlkit.store.fingerprints import of_code

REWARD = """
def score():
    import json, numpy, importlib, rlkit.rewards, is_not_there
    from tables_of_mine import bonus
    import elsewhere_of_mine, broken_of_mine
    importlib.import_module("named_of_mine")
"""
FILES = {
    "project/mine.py": REWARD,
    "project/tables_of_mine/__init__.py": "",
    "project/tables_of_mine/bonus.py": "def f():\n    from .a.x import utils\n    from .b.x.utils import g\n",
    "project/tables_of_mine/a/x/utils.py": "from ... import bonus\nfrom ...c.x import utils",
    "project/tables_of_mine/b/x/utils.py": "",
    "project/tables_of_mine/c/x/utils.py": "",
    "project/named_of_mine.py": "raise SystemExit('never run')",
    "project/broken_of_mine.py": "def (",
    "lib/elsewhere_of_mine.py": "",
}


def test_an_edit_to_any_imported_file_changes_one_fingerprint(tmp_path, monkeypatch):
    for name, text in (FILES | {"project/unused.py": "", "project/tables_of_mine/unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    functions = [f"{tmp_path}/project/mine.py:score"]
    for name, text in FILES.items():
        before = of_code(functions)
        (tmp_path / name).write_text(text + "\n# edited")
        after = of_code(functions)
        assert len(before) == len(FILES) and before.keys() == after.keys()
        [label] = [label for label in before if before[label] != after[label]]
        assert name.endswith(label)
