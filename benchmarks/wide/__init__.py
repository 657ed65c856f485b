"""Every reader, step, sampler and writer, each beside what a user would write instead."""
