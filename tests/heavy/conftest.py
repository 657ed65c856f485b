import os

# TRL reports each trainer that is made, also in the processes that tests start.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
