"""Where the time goes: counting as the pipeline runs, and the report made of that."""
