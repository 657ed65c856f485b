"""Flat files of tokens, read as rows of one length or as the documents of a Megatron index."""
