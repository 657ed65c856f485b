"""Failed requests, reduced to what is safe to keep, and the errors that users see for them."""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

from aioloader._storage.errors import DeniedError, NotFoundError, StorageError

CANNOT_CONNECT = "cannot connect to the server"
STALLED = "the reply stalled"
CUT_SHORT = "the reply was cut short"
UNTRUSTED = "the server's TLS certificate is not trusted"
NO_CREDENTIALS = "no credentials were found"

_ELSEWHERE = "Serve the file from another server, or download it first"
IGNORES_RANGES = f"the server ignores Range requests. {_ELSEWHERE}"
NO_LENGTH = f"the server sends no Content-Length. {_ELSEWHERE}"
REDIRECT_LOOP = "the server redirects too many times"
_LASTING_FAULTS = {
    "RangeNotSupported|NotPartial": IGNORES_RANGES,
    "Content-Length Header missing": NO_LENGTH,
    "error following redirect": REDIRECT_LOOP,
    "InvalidCertificate": UNTRUSTED,
}
_METADATA_REQUEST = re.compile(
    r"Error performing \w+ \S+/(latest/(api/token|meta-data)|computeMetadata|metadata/identity)"
)


class Refusal(NamedTuple):
    """Why a request failed. obstore's own errors quote signatures, and this holds no secret."""

    status: int
    """The HTTP status, or zero if there is none."""
    reason: str
    retryable: bool
    retry_after: float | None = None
    """The seconds that the server has asked us to wait."""

    @classmethod
    def of_status(cls, status: int, code: str = "", retry_after: float | None = None) -> "Refusal":
        phrase = next((known.phrase for known in HTTPStatus if known == status), "")
        reason = f"the server answered {status} {phrase}".strip() + (f" ({code})" if code else "")
        retryable = status in (408, 429) or (status >= 500 and status != 501)
        return cls(status, reason, retryable, retry_after)


class RequestFailed(Exception):
    """Carries the ``Refusal`` of a request that did not go through obstore to the retry loop."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal)
        self.refusal = refusal


class RefusedError(StorageError):
    """A server's final answer, other than 401, 403 or 404."""

    status = 0


def is_panic(error: BaseException) -> bool:
    """Return whether this is a Rust panic in obstore, which is not even an ``Exception``."""
    return type(error).__name__ == "PanicException"


def is_rejected_key(error: Exception) -> bool:
    """Return whether obstore met a key that it cannot spell. It exports no class for that."""
    return type(error).__name__ == "InvalidPathError"


def understand(error: BaseException, scrub: Callable[[str], str]) -> Refusal:
    """Return what an error of obstore's means. Its text is all that there is to go by."""
    if isinstance(error, RequestFailed):
        return error.refusal
    text, kind = str(error), type(error).__name__
    if "Panic" in kind:
        return Refusal(0, "obstore rejects the URL, the credentials or an option", False)
    if _METADATA_REQUEST.search(text):
        return Refusal(0, NO_CREDENTIALS, not re.search(r"status code: 40\d", text))
    if match := re.search(r"credential provider: (.*)", text):
        return Refusal(403, f"the credential provider raised {scrub(match[1])}", False)
    if match := re.search(r"status code: (\d{3})", text):
        code = re.search(r"<Code>([A-Za-z]{1,60})</Code>", text)
        return Refusal.of_status(int(match[1]), code[1] if code else "")
    if "BareRedirect" in text:
        return Refusal(301, "the server redirects, but not to an address. Check the region", False)
    if isinstance(error, FileNotFoundError):
        return Refusal(404, "it was not found", False)
    if kind in ("PermissionDeniedError", "UnauthenticatedError"):
        return Refusal(403, "access was denied", False)
    for pattern, reason in _LASTING_FAULTS.items():
        if re.search(pattern, text):
            return Refusal(0, reason, False)
    if match := re.search(r"kind: (Connect|Timeout|Request|Interrupted|Decode|Body)\b", text):
        reasons = {"Connect": CANNOT_CONNECT, "Timeout": STALLED}
        return Refusal(0, reasons.get(match[1], CUT_SHORT), True)
    return Refusal(0, scrub(text) or kind, False)


def no_credentials(name: str) -> DeniedError:
    return DeniedError(
        f"Cannot read {name}: {NO_CREDENTIALS} in storage_options, the environment, ~/.aws or "
        "the machine's metadata service. "
        'For a public bucket, pass storage_options={"skip_signature": True}.'
    )


def error_for(name: str, refusal: Refusal, attempts: int) -> OSError:
    """Return the error to raise when a request for this object is given up."""
    if refusal.reason == NO_CREDENTIALS:
        return no_credentials(name)
    if refusal.status in (404, 410):
        return NotFoundError(f"There is no object at {name}: {refusal.reason}.")
    if refusal.status in (401, 403):
        advice = "Check the keys in storage_options, and that a signed URL has not expired."
        if name.startswith("hf://"):
            advice = (
                "Check the dataset's name. If it is private or gated, log in or set HF_TOKEN to a "
                "token that may read it, and accept its terms on its page."
            )
        return DeniedError(f"Access to {name} is denied: {refusal.reason}. {advice}")
    tries = f" after {attempts} attempts" if attempts > 1 else ""
    if refusal.retryable:
        wait = (
            f", and asks for a pause of {refusal.retry_after:.0f} s" if refusal.retry_after else ""
        )
        return StorageError(
            f"Cannot reach {name}{tries}: {refusal.reason}{wait}. To wait longer, raise "
            "retry_timeout or max_retries in storage_options."
        )
    error = RefusedError(f"Cannot use {name}{tries}: {refusal.reason}.")
    error.status = refusal.status
    return error
