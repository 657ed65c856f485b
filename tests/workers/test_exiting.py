"""Python does not end under a thread that is inside a library."""

import signal

from tests.promises.kit import script


def test_ctrl_c_waits_for_a_decoder_and_ends_as_itself(tmp_path):
    source = """
        import os, signal, threading, time
        import pyarrow as pa, pyarrow.parquet as pq, aioloader as al
        from aioloader._formats.parquet.row_groups import RowGroup

        def slowly(*arguments, produce=RowGroup.tables):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(1.5)
            exec("")  # As an import does. It makes Python forget an interrupt that it has reported.
            print("left the library", flush=True)
            return produce(*arguments)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        RowGroup.tables = slowly
        pq.write_table(pa.table({"n": [1]}), "a.parquet")
        list(al.DataLoader(al.read_parquet("a.parquet"), num_workers=0))
    """
    with script(tmp_path, source) as process:
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (-signal.SIGINT, "left the library\n"), errors
