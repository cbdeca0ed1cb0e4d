import shutil
import subprocess
import sys

import pytest
from reference import ROOT

import embedkit as ek


def offering(name, hook="embedkit_processors"):
    return f"""
        import embedkit as ek
        @ek.hookimpl
        def {hook}():
            return {{{name!r}: lambda: "made by " + __name__}}
    """


def test_plugins_load_on_first_use_only(install, python):
    install("lazy", offering("mine"))
    code = """
        import sys, embedkit as ek
        print("lazy" in sys.modules, ek.make_processor("mine"))
    """
    assert python(code) == "False made by lazy"
    assert "unknown processor 'mine'" in python(code, fails=True, EMBEDKIT_DISABLE_PLUGINS="1")
    assert python("import embedkit as ek; print(ek.make_processor('modulo', buckets=2))", EMBEDKIT_DISABLE_PLUGINS="1")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import a_missing_module", "a_missing_module"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        (offering("x", "embedkit_procesors"), "unknown hook 'embedkit_procesors'"),
        (offering("x").replace("return {", "return 1 / 0, {"), "ZeroDivisionError"),
        (offering("x").replace("return {", "return [] and {"), "must return {name: factory}"),
        (offering("x").replace("@ek.hookimpl", ""), "@embedkit.hookimpl"),
    ],
)
def test_a_broken_plugin_warns_once_and_stops_nothing(install, python, source, cause):
    install("broken", source)
    install("sound", offering("mine"))
    output = python("""
        import warnings, embedkit as ek
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(ek.make_processor("mine"), ek.make_processor("modulo", buckets=2))
        print(len(caught), caught[0].message)
    """)
    assert output.startswith("made by sound Modulo(buckets=2)\n1 embedkit plugin broken") and cause in output


def test_a_duplicate_name_names_both_plugins(install, python):
    install("rival", offering("truncate"))
    error = python("import embedkit as ek; ek.make_processor('truncate', length=1)", fails=True)
    assert "'truncate' is registered by both embedkit.processors and rival" in error


def test_an_unknown_name_or_option_is_explained():
    with pytest.raises(ValueError, match=r"unknown processor 'trunc'; the known ones are: .*truncate.*install that"):
        ek.make_processor("trunc")
    with pytest.raises(TypeError, match=r"processor 'truncate': .*'size'"):
        ek.make_processor("truncate", size=3)


@pytest.mark.slow
def test_the_example_plugin_installs_and_is_found(tmp_path, python):
    source = shutil.copytree(ROOT / "plugins/embedkit-recency", tmp_path / "source")
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    code = """
        import embedkit as ek
        print(ek.make_processor("recency", half_life=1)(ek.Batch.from_lists({"a": [[5, 6]]})).weights)
    """
    assert python(code, PYTHONPATH=str(site)) == "[0.5 1. ]"
