"""Working under a Lightning ``Trainer``, without importing it.

Lightning's protocol is ``sampler.set_epoch`` and the two state methods, and that is not enough:

- It shares out only torch's loaders.
- It does not load the state that it saved at the end of an epoch, nor any state at all once
  ``estimated_stepping_batches`` has set the data up.
- It saves only the first rank's state.
- After some resumes, it skips a number in its count of epochs.
- It takes one batch ahead from a loader with no length, and the first before it sets the epoch.

So once a program has imported Lightning, a loader hands its ``iter()`` and ``state_dict()`` over
to this package, which finds the trainer on the call stack and reads and corrects its progress.

- ``link`` does that for ``aioloader.DataLoader``. Start there.
- ``callers`` finds Lightning's parts on the stack.
- ``fit_loop`` reads a fit loop's progress and checkpoint. ``aioloader.torch`` uses it too.
- ``estimate`` corrects ``estimated_stepping_batches``.
"""
