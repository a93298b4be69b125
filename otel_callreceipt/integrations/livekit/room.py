"""What a room says about the caller: whether the call was answered, and how it ended."""

from livekit import rtc

from ...core.events import CallStatus
from ..watch import Watch

_REASON = rtc.DisconnectReason
_ENDINGS: dict[int | None, CallStatus] = {
    _REASON.USER_REJECTED: "busy",
    _REASON.USER_UNAVAILABLE: "no-answer",
    _REASON.SIP_TRUNK_FAILURE: "failed",
    _REASON.MEDIA_FAILURE: "failed",
    _REASON.CONNECTION_TIMEOUT: "failed",
    _REASON.JOIN_FAILURE: "failed",
    _REASON.SERVER_SHUTDOWN: "failed",
}


class Presence:
    """The caller is the participant that the session is linked to or, until there is one, the first SIP one."""

    def __init__(self, room: rtc.Room, watch: Watch) -> None:
        self.room, self._watch = room, watch
        self._identity: str | None = None
        self._ringing = False
        room.on("participant_connected", watch.guard(self._changed))
        room.on("participant_attributes_changed", watch.guard(lambda changes, participant: self._changed(participant)))
        room.on("participant_disconnected", watch.guard(self._left))

    def link(self, participant: rtc.RemoteParticipant) -> None:
        self._identity = participant.identity
        self._changed(participant)

    def _changed(self, participant: rtc.RemoteParticipant) -> None:
        by_phone = participant.kind == rtc.ParticipantKind.PARTICIPANT_KIND_SIP
        if self._identity is None and by_phone:
            self._identity = participant.identity
        if participant.identity != self._identity or self._watch.connected:
            return
        if not by_phone or participant.attributes.get("sip.callStatus") == "active":
            self._watch.connect()
        elif not self._ringing:
            self._ringing = True
            self._watch.call.status("ringing")

    def _left(self, participant: rtc.RemoteParticipant) -> None:
        if participant.identity == self._identity:
            self._watch.leave(_ENDINGS.get(participant.disconnect_reason))
