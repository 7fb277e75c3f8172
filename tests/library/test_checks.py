import pytest

from redea.directors.checks import Check


@pytest.mark.parametrize(
    ("command", "own", "tested"),
    [
        ("pytest -q", "tests/unit/a.py test_b.py conftest.py", "src/a.py src/latest.py contest.py"),
        ("uv run pytest test_a.py::test_b", "test_a.py tests/data.json", "test_b.py a.py"),
        ("python -m unittest test_gone", "test_gone.py", "gone.py"),
        ("cd api && pytest tests", "api/tests/test_a.py", "web/tests/test_a.py api/a.py"),
        ("go test ./...", "p/a_test.go p/testdata/in", "p/a.go"),
        ("npm test", "package.json src/a.spec.ts jest.config.js", "src/a.ts Makefile"),
        ("make check", "Makefile src/ParserTest.java", "src/Parser.java package.json"),
        ("./scripts/ci && mypy src/a.py", "scripts/ci", "src/a.py"),
        ("python -m grade app.py", "grade.py", "app.py"),
        ("python app.py | diff - expected.txt", "expected.txt", "app.py"),
        ('[ "$(python app.py)" = 3 ]', "", "app.py"),
        ("grep -q fixed app.py", "", "app.py tests/a.py"),
    ],
)
def test_a_checks_own_files_are_told_from_what_it_tests(command, own, tested):
    check, paths = Check(command, "/w", lambda path: path != "test_gone"), f"{own} {tested}".split()
    assert [p for p in paths if check.is_steered_by(p) or check.runs_test(p)] == own.split()
