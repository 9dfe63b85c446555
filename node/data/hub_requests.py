"""Retries a download from the Hugging Face hub, and says in one line why it failed."""

import logging
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import TypeVar

from dgrpo.node.errors import Halt, InputError, first_line

log = logging.getLogger(__name__)

Result = TypeVar("Result")

TRIES = 5
# The seconds before the second try. Each later pause is twice as long.
FIRST_PAUSE = 2.0

_NO_ACCESS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def from_hub(what: str, download: Callable[[], Result], advice: str = "") -> Result:
    """Return what `download` returns, trying again while the hub is busy or out of reach.

    Raises Halt if that lasts, so that a service manager starts the node again. Any other failure is an
    InputError. Both messages name `what`, and end with `advice`.
    """
    import tenacity

    def announce(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        log.warning("cannot get %s from the hub (%s); trying again", what, outage_of(error))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: bool(outage_of(error))),
        stop=tenacity.stop_after_attempt(TRIES),
        wait=tenacity.wait_exponential(FIRST_PAUSE),
        before_sleep=announce,
        reraise=True,
    )
    try:
        return retrying(download)
    # The hub's client lets the errors of the libraries under it through.
    except Exception as error:
        failed, advice = f"cannot get {what} from the hub", f"; {advice}" if advice else ""
        if outage := outage_of(error):
            raise Halt(f"{failed} in {TRIES} tries ({outage}); try again later{advice}") from error
        if http_status(error) in _NO_ACCESS:
            raise InputError(
                f"{failed}: it is gated or private, or does not exist; check its name, ask for access on "
                f"its page there, and set HF_TOKEN to a token of that account{advice}"
            ) from error
        raise InputError(f"{failed} ({first_line(error).partition('. ')[0]}){advice}") from error


def outage_of(error: BaseException | None) -> str | None:
    """Return how the hub failed, if that may pass by itself."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    if status := http_status(error):
        return f"HTTP {status}" if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _BUSY else None
    for cause in _causes(error):
        if isinstance(cause, OfflineModeIsEnabled):
            return None
        # By name, since the client's HTTP library is httpx in some releases and httpx2 in others.
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if kinds & {"TransportError", "ConnectionError", "TimeoutError", "XetDownloadError"}:
            return first_line(cause)
    return None


def http_status(error: BaseException | None) -> int | None:
    """Return the HTTP status that caused the error, if one did."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response.status_code for response in responses if response is not None), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
