"""Orders that are walked, not computed, because they depend on lengths: packs, buckets and mixes.

Such an order is a small tree of cursors. Every rank walks the whole of it, using only keys and
lengths, and keeps its own rows. So a state is the same on every rank and fits any number of them.
"""
