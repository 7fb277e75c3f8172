"""`search` with `symbol`, on two real language servers."""

import shutil
from pathlib import Path

import pytest

from redea.settings.declare import Settings
from redea.tools.files.search import SEARCH
from tests.files.test_diagnostics import install_ty


async def test_ty_tells_apart_two_symbols_of_one_name(desk):
    install_ty(desk)
    desk.settings = Settings({"policy.deny": ("read(closed.py)",)})
    desk.put("shop.py", "class Cart:\n    def total(self):\n        return 1  # total\n")
    desk.put("sums.py", "def total():\n    return 2\n\ntotal()\n")
    desk.put("use.py", "from shop import Cart\n\nprint('😀😀😀😀😀😀', Cart().total())\n")
    assert (await desk.ok(SEARCH, symbol="total")).split("\n") == [
        *("Definition of Cart.total:", "shop.py:2:    def total(self):"),
        *("Definition of total:", "sums.py:1:def total():"),
        *("1 reference to Cart.total:", "use.py:3:print('😀😀😀😀😀😀', Cart().total())"),
        *("1 reference to total:", "sums.py:4:total()"),
        "[The word is also in 1 other line. `pattern` finds all.]",
    ]
    text = await desk.ok(SEARCH, symbol="Basket.total")
    assert "Definition of Cart.total" in text and "None of these is defined in Basket" in text
    text = await desk.ok(SEARCH, symbol="total", path="use.py", context=1)
    assert "1-class Cart:\nshop.py:2:" in text and "sums.py" not in text
    # The server is running by now, and must hear of what commands change.
    desk.put("closed.py", "from shop import Cart\nCart().total()  # classified\n")
    desk.put("use.py", "from shop import Cart\nCart().total()\n")
    text = await desk.ok(SEARCH, symbol="Cart.total")
    assert "use.py:2:Cart().total()" in text and "sums.py" not in text
    assert "closed.py" not in text and "files that cannot be shown" in text


@pytest.mark.system
async def test_typescripts_server_follows_an_import_under_another_name(desk):
    shutil.copytree(Path.home() / ".cache/redea-ci/typescript", desk.root, True, dirs_exist_ok=True)
    desk.settings = Settings()
    desk.put(".gitignore", "node_modules\n")
    desk.put("tsconfig.json", '{"include": ["src"]}')
    desk.put("src/a.ts", "export function grandTotal() {}\nclass B {\n  grandTotal = 1;\n}\n")
    desk.put("src/b.ts", 'import { grandTotal as sum } from "./a";\nsum();\n')
    assert (await desk.ok(SEARCH, symbol="grandTotal")).split("\n") == [
        *("Definition of grandTotal:", "src/a.ts:1:export function grandTotal() {}"),
        *("Definition of B.grandTotal:", "src/a.ts:3:  grandTotal = 1;"),
        "2 references to grandTotal:",
        *('src/b.ts:1:import { grandTotal as sum } from "./a";', "src/b.ts:2:sum();"),
        "0 references to B.grandTotal.",
    ]


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("a.zig", {}, "`diagnostics.servers` names none for these files"),
        ("a.rs", {}, "`diagnostics.servers` names none for .rs files"),
        ("a.py", {"diagnostics.enabled": False}, "`diagnostics.enabled` is off"),
        ("a.py", {"mode": "ask"}, "in ask mode"),
        ("a.x", {"diagnostics.servers": {"x": "absent --stdio"}}, "absent is not installed"),
    ],
)
async def test_without_a_server_the_answer_says_why_and_lists_the_word(desk, name, settings, cause):
    desk.settings = Settings(settings)
    desk.put(name, "total()\nsubtotal()\n")
    for _ in range(3):  # a server is given up after two starts
        note, *lines = (await desk.ok(SEARCH, symbol="total")).split("\n")
        assert note.startswith(f"[No language server answered: {cause}")
        assert lines == [f"{name}:1:total()"]


async def test_what_is_no_symbol_is_refused(desk):
    assert "use `pattern`" in await desk.refused(SEARCH, symbol="def .*")
    assert "not both" in await desk.refused(SEARCH, symbol="a", pattern="b")
