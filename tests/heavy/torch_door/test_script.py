"""What a whole script sees of its workers."""

from tests.promises.kit import output_of


def test_spawn_runs_the_top_level_again_only_where_it_is_guarded(tmp_path):
    source = """
        import torch
        from aioloader.torch import DataLoader
        torch.set_default_dtype(torch.float64)

        def dtype():
            options = {"collate_fn": lambda _: torch.ones(1), "multiprocessing_context": "spawn"}
            return next(iter(DataLoader([0], num_workers=1, **options))).dtype

        if __name__ == "__main__":
            print(dtype())
        """
    assert output_of(tmp_path, source) == "torch.float64\n"
    unguarded = source.replace('__name__ == "__main__"', "print('top level') is None")
    assert output_of(tmp_path, unguarded).count("top level") == 1


def test_a_stream_survives_sigterm_and_a_fork_gets_an_error(tmp_path):
    source = """
        import os, signal, warnings, psutil
        from aioloader.torch import DataLoader, IterableDataset
        warnings.simplefilter("ignore", DeprecationWarning)

        class Numbers(IterableDataset):
            def __iter__(self):
                return iter(range(50))

        def shield(worker):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

        batches = iter(DataLoader(Numbers(), num_workers=1, worker_init_fn=shield))
        next(batches)
        for child in psutil.Process().children(recursive=True):
            child.terminate()
        if not (pid := os.fork()):
            signal.alarm(30)
            try:
                next(batches)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
        print(sum(1 for _ in batches))
    """
    assert output_of(tmp_path, source).endswith("Iterate the loader again in this one.\n49\n")
