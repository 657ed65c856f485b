"""Workers that are new interpreters."""

import textwrap

import aioloader as al
from tests.promises.kit import output_of
from tests.workers.kit import results


def test_no_fork_follows_the_imports_or_the_unpickling_of_the_users_code(tmp_path):
    """Either may start CUDA, which a fork cannot use."""
    module = """
        import os
        IMPORTED_IN = os.getpid()
        class Model:
            def __reduce__(self):
                return Model, ()
            def __init__(self):
                self.made_in = os.getpid()
            def __call__(self, sample):
                return IMPORTED_IN == self.made_in == os.getpid()
    """
    (tmp_path / "model.py").write_text(textwrap.dedent(module))
    source = """
        import aioloader as al, model
        data = al.Subset(range(8), range(8)).map(model.Model())
        with al.DataLoader(data, None, num_workers=2, start_method="spawn") as loader:
            print(*set(loader))
    """
    assert output_of(tmp_path, source) == "True\n"


def test_a_new_interpreter_has_every_public_name():
    """It puts off the package's ``__init__`` until one is asked for."""

    def names(_):
        scope = {}
        exec("from aioloader import *", scope)
        return sorted(scope.keys() - {"__builtins__"}), hasattr(al, "no_such_name")

    assert results(names, 1, start_method="spawn") == [(sorted(al.__all__), False)]
