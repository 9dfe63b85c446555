"""The parts of a member that last from one round to the next."""

from dgrpo.node.protocol.context import Context
from dgrpo.node.protocol.event_log import EventLog
from dgrpo.node.protocol.inbox import Inbox
from dgrpo.node.protocol.jobs import ModelState
from dgrpo.node.protocol.membership.attendance import Attendance
from dgrpo.node.protocol.outbox import Outbox
from dgrpo.node.protocol.round.pace import Pace
from dgrpo.node.protocol.round.patience import Patience
from dgrpo.node.protocol.storage import BlobReader, LedgerReader
from dgrpo.node.protocol.sync.discovery import SnapshotDiscovery
from dgrpo.node.protocol.sync.peers import Peers
from dgrpo.node.protocol.sync.sync_points import SyncPoints
from dgrpo.node.swarm.identity import PeerId


class Parts:
    def __init__(
        self, context: Context, inbox: Inbox, ledger: LedgerReader, files: BlobReader, model: ModelState
    ) -> None:
        self.context = context
        self.inbox = inbox
        self.outbox = Outbox(context, inbox)
        self.discovery = SnapshotDiscovery(context, inbox, ledger.trust())
        self.sync_points = SyncPoints(inbox.chain.genesis, ledger, files)
        self.peers = Peers(context, inbox, self.discovery)
        self.attendance = Attendance(context, inbox, self.outbox, self.peers, self.discovery)
        self.event_log = EventLog(context)
        self.pace = Pace()
        # For contributions and reports, and for the steps of agreement.
        self.patience = Patience(lambda: inbox.chain.manifest.grace)
        self.proposer_patience = Patience(lambda: max(0.5, inbox.chain.manifest.grace / 10))
        self.files = files
        self.model = model
        # The last round of which a block holds this member's own work.
        self.took_part_in = 0
        self.has_piece_to_spot_check = False
        # From each peer, as last measured.
        self.drift: dict[PeerId, float] = {}
        # Why this member last voted against a block of the open height.
        self.objection = ""
