"""Workers that are new interpreters."""

import textwrap

from tests.promises.kit import output_of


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
