"""The process pool, its launchers and its transports.

``pool`` is the caller's side and ``worker`` the other. A launcher starts and ends the processes,
and a transport carries jobs to them and batches back. They are paired in three ways:

- ``ForkLauncher`` with an ``Arena`` of shared memory, for ``start_method="fork"``.
- ``SpawnLauncher`` with an ``Arena``, for ``"spawn"`` and for readers that run no user's code.
- ``SubprocessLauncher`` with ``Pipes``, for ``"spawn"`` where there is no shared memory.

``forking``, ``spawning`` and the ``forkserver`` under them can be imported only on Linux.
"""
