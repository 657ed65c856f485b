"""The cache on local disk, of downloaded blocks and decoded data."""
