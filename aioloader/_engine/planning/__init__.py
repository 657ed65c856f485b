"""The plan stage: which samples go into each batch, and the state once it is delivered."""
