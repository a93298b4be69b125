"""An integration records into a call that the application has open, and leaves it for the application to close."""

from .. import runtime
from ..tracing.call import Call, current_call


def borrow(call_id: str | None) -> Call | None:
    """The open call with this id, or the current one if there is no id."""
    hub = runtime.current().hub
    call = current_call() if call_id is None else hub.find(hub.key.pseudonym(str(call_id)))[1]
    return call if call and not call.closing else None
