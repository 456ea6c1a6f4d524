"""What importing mxrec does, and says when it cannot."""

import shutil
from pathlib import Path

import pytest
import tensorflow as tf

import mxrec
from mxrec._tf import library
from tests.helpers import COMMAND, run_python


def copy_without_ops(folder):
    package = folder / "mxrec"
    shutil.copytree(Path(mxrec.__file__).parent, package, ignore=shutil.ignore_patterns("*.so"))
    return package


def import_error(folder):
    code = "import sys; sys.path.insert(0, sys.argv[1]); import mxrec"
    return run_python(code, folder, check=False).stderr.splitlines()[-1]


@pytest.mark.slow
def test_ops_built_for_other_tensorflows_are_named_and_never_loaded(tmp_path):
    package = copy_without_ops(tmp_path)
    for version in "2.10", "2.9":
        (package / f"_ops_tf{version}.so").write_text("not a library")
    message = import_error(tmp_path)
    assert message.startswith(
        f"ImportError: mxrec was built for TensorFlow 2.9, 2.10, but TensorFlow {tf.__version__} is"
    )
    assert "`pip install .`" in message


@pytest.mark.slow
def test_the_ops_of_this_tensorflow_are_chosen_among_others(tmp_path):
    package = copy_without_ops(tmp_path)
    (package / Path(library.PATH).name).symlink_to(library.PATH)
    for version in "2.1", "2.9", "3.0":
        (package / f"_ops_tf{version}.so").write_text("not a library")
    code = "import sys; sys.path.insert(0, sys.argv[1]); import mxrec; print(mxrec.__path__[0])"
    assert run_python(code, tmp_path).stdout.strip() == str(package)


@pytest.mark.parametrize(
    ("code", "prefix"),
    [("import mxrec; mxrec.SparseEmbedding", "ImportError"), (COMMAND, "mxrec demo")],
)
def test_a_missing_tensorflow_is_asked_for(code, prefix):
    result = run_python(
        f"import sys; sys.modules['tensorflow'] = None; {code}", "demo", check=False
    )
    message = result.stderr.splitlines()[-1]
    assert result.returncode == 1
    assert message.startswith(f"{prefix}: mxrec needs TensorFlow, which is not installed.")
    assert "pip install 'tensorflow-cpu==" in message


def test_what_a_broken_tensorflow_lacks_is_named(tmp_path):
    (tmp_path / "tensorflow.py").write_text("import its_dependency")
    assert import_error(tmp_path) == "ModuleNotFoundError: No module named 'its_dependency'"


@pytest.mark.slow
def test_the_command_gives_that_message_with_no_traceback(tmp_path):
    (copy_without_ops(tmp_path) / "_ops_tf2.9.so").write_text("not a library")
    code = f"import sys; sys.path.insert(0, sys.argv.pop(1))\n{COMMAND}"
    result = run_python(code, tmp_path, "demo", check=False)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("mxrec: mxrec was built for TensorFlow 2.9")
    assert "Traceback" not in result.stderr


def test_missing_ops_name_the_build_command(tmp_path):
    copy_without_ops(tmp_path)
    assert "make build" in import_error(tmp_path)


@pytest.mark.slow
def test_importing_wraps_only_what_may_run_before_the_first_table():
    run_python("""
        import keras, tensorflow as tf
        owners = keras.layers.TFSMLayer, keras.Sequential, keras.Variable, keras.Optimizer
        owners += tf.GradientTape, tf.train.Checkpoint
        def members():
            bases = {base for owner in owners for base in owner.__mro__}
            return {f"{b.__name__}.{name}": x for b in bases for name, x in vars(b).items()}
        before = members()
        import mxrec
        changed = sorted(name for name, x in members().items() if x is not before.get(name))
        listed = mxrec._keras.wrappers.WRAPPERS["import"]
        assert changed == sorted(f"{owner.__name__}.{name}" for owner, name, _ in listed)
    """)
