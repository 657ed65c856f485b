"""The Hub's endpoint, token and offline mode, as ``huggingface_hub`` has them.

That library reads most of its variables when it is imported, which transformers may have done
before the script set them. The endpoint and the two switches that withhold something are
therefore read from the environment too. Every function here blocks.
"""

import os
import re
from typing import Any

from aioloader._base.libraries import require
from aioloader._storage.errors import DeniedError


def endpoint(given: str | None) -> str:
    url: str = given or os.environ.get("HF_ENDPOINT") or _library("constants").ENDPOINT
    if not re.match(r"https?://[^/@]+(/|$)", url):
        raise ValueError(
            "HF_ENDPOINT, or the option endpoint, must start with https:// and hold no password."
        )
    return url.rstrip("/")


def is_offline() -> bool:
    return _is_on("HF_HUB_OFFLINE")


def token(given: str | bool | None) -> str:
    """Return the token to send now, or an empty text. This renews a login that has expired."""
    if given is None and _is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return ""
    try:
        found: str = (_library("utils").get_token_to_send(given) or "").strip()
    except (OSError, _library("errors").OIDCError) as error:
        raise DeniedError(f"Cannot get a Hugging Face token: {error}") from None
    if not re.fullmatch(r"[!-~]*", found):
        raise DeniedError("The Hugging Face token holds a space or a character that no token has.")
    return found


def _is_on(name: str) -> bool:
    constants = _library("constants")
    set_later = os.environ.get(name, "").upper() in constants.ENV_VARS_TRUE_VALUES
    return set_later or bool(getattr(constants, name))


def _library(module: str) -> Any:
    return require(f"huggingface_hub.{module}", extra="remote", purpose="Reading an hf:// URL")
