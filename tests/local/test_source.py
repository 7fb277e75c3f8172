import pytest

from redea.errors import UsageError
from redea.inference import catalog
from redea.inference.auth.keys import Keys
from redea.inference.connect import check_model
from redea.inference.local.source import Source, choose_gguf, parse
from redea.settings.declare import Settings

SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
FILES = ["README.md", "m-BF16.gguf", "m-Q4_K_M.gguf", "m-IQ4_XS.gguf", "mmproj-F16.gguf", *SPLIT]


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a:b.gguf").touch()
    assert parse("org/repo") == Source("org/repo")
    assert parse("org/repo-1.5:q4_k_m") == Source("org/repo-1.5", "q4_k_m")
    assert parse("./a:b.gguf") == Source(tmp_path / "a:b.gguf")
    assert parse(f"{tmp_path}:F16") == Source(tmp_path, "F16")


@pytest.mark.parametrize(
    "name", ["model", "model.gguf", "a/b/c", "org/..", "org/re po", "org/repo:"]
)
def test_a_wrong_name_shows_the_right_forms(name):
    with pytest.raises(UsageError, match="local/ORG/REPO"):
        parse(name)


def test_a_missing_file_is_named_before_anything_starts(tmp_path):
    profile = catalog.resolve(f"local/{tmp_path}/m.gguf", Settings(), {})
    with pytest.raises(UsageError, match=f"no model at {tmp_path}/m.gguf"):
        check_model(profile, Keys({}))


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [(None, ["m-Q4_K_M.gguf"]), ("q8_0", SPLIT), ("m-BF16.gguf", ["m-BF16.gguf"])],
)
def test_choosing_a_quantisation(wanted, chosen):
    assert choose_gguf(FILES, Source("org/repo", wanted)) == chosen


@pytest.mark.parametrize("wanted", ["F16", "Q4_XS", "Q4_K"])
def test_a_missing_quantisation_lists_those_that_exist(wanted):
    with pytest.raises(UsageError, match=r"m-IQ4_XS\.gguf, m-Q4_K_M\.gguf"):
        choose_gguf(FILES, Source("org/repo", wanted))


def test_other_repositories():
    source = Source("org/repo")
    assert choose_gguf(["only.gguf"], source) == ["only.gguf"]
    assert choose_gguf(["model.safetensors"], source) == []
    with pytest.raises(UsageError, match="no GGUF or safetensors"):
        choose_gguf(["pytorch_model.bin"], source)
    with pytest.raises(UsageError, match="1 of the 2 parts"):
        choose_gguf(SPLIT[:1], source)


def test_without_a_key_the_model_is_a_local_one_with_native_calls():
    profile = catalog.resolve(catalog.pick_model(Settings(), {}), Settings(), {})
    assert profile.embedded and profile.tool_protocol == "native"
    assert parse(profile.model).quantisation
