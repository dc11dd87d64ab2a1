"""Importing the objects that a manifest names."""

import sys
from types import ModuleType

import pytest

from agentpool.manifest import ImportFailed, import_object, imports


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Make a folder of modules, which are forgotten after the test."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def folder(name, files):
        for file, source in files.items():
            path = tmp_path / name / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        return tmp_path / name

    yield folder
    for name in [name for name in sys.modules if name.startswith("till")]:
        del sys.modules[name]


@pytest.mark.parametrize("path", ["till.cash.Drawer.size", "till.cash:Drawer.size"])
def test_both_spellings_reach_an_object(folder, path):
    assert import_object(path, folder("shop", {"till/cash.py": "class Drawer:\n    size = 3"})) == 3


def test_each_folder_gets_its_own_module_of_a_name(folder):
    files = {"till.py": "from till_data import name\nsales = [name]"}
    one, two = (folder(name, files | {"till_data.py": f"name = {name!r}"}) for name in ("one", "two"))
    sales = import_object("till.sales", one)
    assert (sales, import_object("till.sales", two)) == (["one"], ["two"])
    assert import_object("till.sales", one) is sales


def test_a_folder_does_not_see_another_folders_modules(folder):
    one, two = folder("one", {"till.py": "sales = []"}), folder("two", {"till_other.py": ""})
    sales = import_object("till.sales", one)
    with pytest.raises(ImportFailed, match="no module 'till'"):
        import_object("till.sales", two)
    assert sys.modules["till"].sales is sales


def test_a_tool_can_import_its_neighbour_when_it_is_called(folder):
    files = {"till.py": "def total():\n    import till_late\n    return till_late.total", "till_late.py": "total = 7"}
    assert import_object("till.total", folder("shop", files))() == 7


def test_a_script_that_was_loaded_from_a_folder_under_another_name_stays_visible(folder):
    one = folder("one", {"till.py": "sales = []"})
    two = folder("two", {"till.py": "from till_host import name"})
    host = ModuleType("till_host")
    host.__file__, host.name = str(one / "app.py"), "host"
    sys.modules["till_host"] = host
    import_object("till.sales", one)
    assert import_object("till.name", two) == "host"


def test_installed_packages_are_found(folder):
    assert import_object("sys.exit", folder("shop", {"till.py": ""})) is sys.exit


@pytest.mark.parametrize(
    ("path", "source", "words"),
    [
        ("tilll.refund", "", "no module 'tilll'"),
        ("till.refnd", "refund = 1", "did you mean 'refund'"),
        ("till.refund", "import till_gone", "ModuleNotFoundError: No module named 'till_gone'"),
        ("till.refund", "def (", "SyntaxError"),
        ("till.refund", "raise SystemExit(3)", "SystemExit"),
    ],
)
def test_a_failed_import_names_its_cause(folder, path, source, words):
    with pytest.raises(ImportFailed, match=words):
        import_object(path, folder("shop", {"till.py": source}))


def test_further_objects_of_a_module_take_no_import_until_the_module_changes(folder, monkeypatch):
    shop = folder("shop", {"till.py": "class Drawer:\n    size = 3\nsales = 1"})
    assert import_object("till.sales", shop) == 1
    with monkeypatch.context() as patch:
        patch.delattr(imports, "_import_innermost")
        assert [import_object(path, shop) for path in ("till.Drawer.size", "till:sales")] == [3, 1]
        with pytest.raises(ImportFailed, match="did you mean 'sales'"):
            import_object("till.sale", shop)
    (shop / "till.py").write_text("sales = 2")
    with imports.reloading_changed_modules([shop]):
        assert import_object("till.sales", shop) == 2


def test_a_late_import_prefers_the_folder_that_was_loaded_last(folder):
    source = "def name():\n    import till_late\n    return till_late.name"
    one = folder("one", {"till.py": source, "till_late.py": "name = 'one'"})
    two = folder("two", {"till_two.py": source, "till_late.py": "name = 'two'"})
    import_object("till.name", one)
    import_object("till_two.name", two)
    assert import_object("till.name", one)() == "one"
