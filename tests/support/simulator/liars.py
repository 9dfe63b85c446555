"""Scripted liars. Each runs the real member, and changes what it samples, reports, sends or answers."""

from dataclasses import replace
from itertools import islice

from dgrpo.node.protocol.chain.states import decode_state, encode_state
from dgrpo.node.protocol.consensus.blocks import encode_proposal, encode_vote, make_block, proposed_block
from dgrpo.node.protocol.consensus.quorum import quorum, tolerated_liars
from dgrpo.node.protocol.jobs import CallFailed
from dgrpo.node.protocol.messages.bodies import encode_contribution, encode_report
from dgrpo.node.protocol.messages.results import FalseSlot, PieceResult, encode_results
from dgrpo.node.protocol.messages.signed import Height, Kind, sign, verified
from dgrpo.node.swarm.records import Score, Verdict
from dgrpo.proto.v1 import swarm_pb2 as pb
from support.simulator.model import Weights


class Honest:
    is_honest = True
    accepts_anything = False
    host = None

    def verdict(self, reached, contribution):
        return reached

    def completions(self, chain, sampled):
        return sampled

    def anchor(self, chain, weights):
        return weights

    def result(self, piece, reached):
        return reached

    def reported(self, me, verdicts):
        return verdicts

    def sent(self, message, peer):
        return [message]

    def answered(self, caller, request, reply):
        return reply


# In place of a chunk, it makes a simulated download go on for ever.
DRIP = b"drip"
INVENTED = bytes(32)
PLANTED = Weights(b"poison".ljust(32))

TRICKS = (
    "forge",
    "forge anchors",
    "slander",
    "omit",
    "misscore",
    "equivocate",
    "vote twice",
    "whisper",
    "junk",
    "replay",
    "stonewall",
    "boast",
    "corrupt",
    "deny",
    "drip",
    "plant",
    "claim pruned",
    "trickle",
    "replay joins",
    "censor",
    "dawdle",
    "fall silent",
    "churn",
    "claim key in use",
    "never propose",
    "offer a later pass",
    "offer its own anchor",
    "misstate",
    "false sum",
    "false scores",
    "false inputs",
    "accuse",
    "cover up",
    "withhold results",
    "withhold sums",
)
FALSE_SUM = bytes(range(32))


class Liar(Honest):
    """Plays each of its tricks with this chance, wherever the roster has no more liars than it tolerates."""

    is_honest = False

    def __init__(self, *tricks, chance=1.0, however_many=False):
        assert set(tricks) <= set(TRICKS)
        self.tricks = tricks
        self._chance = chance
        self.however_many = self.accepts_anything = however_many
        self._said = []
        self.joins = {}
        self._is_leaving = False

    def completions(self, chain, sampled):
        return [replace(each, text="poison") for each in sampled] if self._plays("forge") else sampled

    def verdict(self, reached, contribution):
        if not (self.accepts_anything and reached.refusal == "seed"):
            return reached
        return Verdict(reached.digest, scores=(Score(1.0),) * len(contribution.completions))

    def result(self, piece, reached):
        """Return a result to sign. All liars tell one lie alike, as colluders would."""
        manifest, slots = self.host.chain.manifest, piece.slots(self.host.chain.manifest)
        may_accuse = manifest.checks_seeds and not self.host.chain.sharing.step
        if may_accuse and self._plays("accuse"):
            return PieceResult(reached.inputs, (FalseSlot(slots[0], "seed"),))
        if reached.false_slots and not (self.accepts_anything or self._plays("cover up")):
            return reached
        scores = (Score(1.0),) * len(slots) if reached.false_slots else reached.scores
        false = PieceResult(reached.inputs, (), scores, self.host.disk.sums.add(FALSE_SUM))
        if self._plays("false scores"):
            return replace(false, scores=(Score(0.5),) * len(slots))
        if self._plays("false inputs"):
            return replace(false, inputs=INVENTED)
        return false if reached.false_slots or self._plays("false sum") else reached

    def anchor(self, chain, weights):
        return PLANTED if self._plays("forge anchors") else weights

    def reported(self, me, verdicts):
        if self._plays("slander"):
            return {
                sender: each if sender == me else Verdict(each.digest, "seed")
                for sender, each in verdicts.items()
            }
        if self._plays("omit"):
            return {me: verdicts[me]} if me in verdicts else {}
        if self._plays("misscore"):
            return {
                sender: replace(each, scores=(Score(0.5),) * len(each.scores))
                for sender, each in verdicts.items()
            }
        return verdicts

    def sent(self, message, peer):
        random, height = self.host.world.random, message.height
        self._said = [*self._said[-20:], message]
        is_vote = message.kind in (Kind.PROPOSAL, Kind.PREVOTE, Kind.PRECOMMIT)
        if message.kind == Kind.JOIN:
            return [message]
        if self._plays("churn", height) and message.kind == Kind.REPORT:
            self.host.world.after(0, self._leave_and_return)
        if self._plays("fall silent", height) or (self._plays("dawdle", height) and height.round % 3):
            return []
        if message.kind == Kind.PROPOSAL and self._plays("never propose", height):
            return []
        if message.kind == Kind.RESULTS and self._plays("withhold results", height):
            return []
        if (
            message.kind == Kind.CONTRIBUTION
            and not height.pass_number
            and self._plays("offer a later pass", height)
        ):
            # Its absence brings about a later pass, whose reports sign the snapshot too.
            return [] if (height.round - 1) % self.host.world.manifest.snapshot_every == 0 else [message]
        if message.kind == Kind.REPORT and self._plays("misstate", height):
            return [self._with_body(message, encode_report(replace(message.report, state_digest=bytes(32))))]
        if message.kind == Kind.PROPOSAL and self._plays("censor", height):
            return [self._with_body(message, self._censored(message))]
        if self.joins and self._plays("replay joins", height):
            return [message, *self.joins.values()]
        if self._plays("whisper", height) and random.random() < 0.7:
            return []
        if self._plays("vote twice" if is_vote else "equivocate", height) and random.random() < 0.5:
            return [self.other_version(message), message][: random.choice((1, 2))]
        if self._plays("junk", height):
            return [self._with_body(message, random.randbytes(random.randrange(40))), message]
        return [random.choice(self._said), message] if self._plays("replay", height) else [message]

    def answered(self, caller, request, reply):
        random, swarm = self.host.world.random, self.host.world.genesis.swarm
        for wire in request.messages if isinstance(request, pb.PushRequest) else ():
            if wire.kind == pb.KIND_JOIN:
                self.joins[wire.signer] = verified(wire, swarm)
        # The caller may be at a height whose roster does not tolerate this liar.
        if isinstance(request, pb.PullRequest) and not self._is_tolerated(
            Height(request.round, request.pass_number)
        ):
            return reply
        if self._plays("deny"):
            return CallFailed("go away", denied=True)
        if self._plays("stonewall"):
            return pb.PullReply(rules=reply.rules) if isinstance(reply, pb.PullReply) else type(reply)()
        if isinstance(reply, pb.PullReply):
            self._spoil_pull(request, reply)
        if isinstance(reply, pb.OfferReply) and reply.snapshot.chunks:
            self._spoil_offer(reply)
        if isinstance(reply, pb.FetchReply) and request.chunk in (INVENTED, PLANTED.blob.chunks[0]):
            reply.data = DRIP if request.chunk == INVENTED else PLANTED.data
        elif isinstance(reply, pb.FetchReply) and self._plays("drip"):
            reply.data = DRIP
        if isinstance(reply, pb.PullReply) and self._plays("boast"):
            reply.round, reply.first_round, reply.offer_round = (
                reply.round + random.randrange(30) for _ in "abc"
            )
        if isinstance(reply, pb.PullReply) and reply.commits and self._plays("corrupt"):
            del random.choice(reply.commits).precommits[:1]
        if isinstance(reply, pb.FetchReply) and self._plays("corrupt"):
            reply.data = bytes(len(reply.data))
        if isinstance(reply, pb.FetchReply) and len(reply.data) == 32 and self._plays("withhold sums"):
            reply.data = b""
        return reply

    def _plays(self, trick, height=None):
        return (
            trick in self.tricks
            and self.host.world.random.random() < self._chance
            and self._is_tolerated(height)
        )

    def _is_tolerated(self, height):
        world = self.host.world
        roster = world.observer.rosters.get(height) or self.host.chain.roster
        liars = sum(host.peer_id in roster.members and not host.conduct.is_honest for host in world.hosts)
        return self.however_many or liars <= tolerated_liars(len(roster.voters))

    def other_version(self, message):
        return self._with_body(message, self._other_body(message))

    def _spoil_pull(self, request, reply):
        height = Height(reply.round, reply.pass_number)
        if self._plays("fall silent", height) or (self._plays("dawdle", height) and height.round % 3):
            del reply.messages[:]
        for kind, trick in (
            (pb.KIND_PROPOSAL, "never propose"),
            (pb.KIND_RESULTS, "withhold results"),
            (pb.KIND_CONTRIBUTION, "offer a later pass"),
        ):
            if self._plays(trick, height):
                kept = [each for each in reply.messages if each.kind != kind]
                del reply.messages[:]
                reply.messages.extend(kept)
        if self._plays("claim pruned") and reply.round > request.round:
            reply.first_round = reply.offer_round = reply.round
            del reply.commits[:]
        if self._plays("trickle"):
            del reply.commits[1:]
        reply.key_in_use |= self._plays("claim key in use")

    def _spoil_offer(self, reply):
        if self._plays("drip"):
            reply.snapshot.chunks[0] = INVENTED
        elif self._plays("offer a later pass"):
            genesis = self.host.world.genesis
            height = Height(decode_state(reply.start.state, genesis).height.round, 1)
            for chain, commit, _ in islice(self.host.disk.ledger.history(genesis, height.round), 2):
                if chain.height == height:
                    reply.start.CopyFrom(pb.ProvenCommit(state=encode_state(chain), commit=commit.to_wire()))
        elif self._plays("offer its own anchor"):
            reply.snapshot.CopyFrom(PLANTED.blob.to_wire())
            reply.digests = b""
        elif self._plays("plant"):
            reply.snapshot.CopyFrom(PLANTED.blob.to_wire())
            reply.digests = reply.digests and PLANTED.digest + PLANTED.optimiser_digest

    def _leave_and_return(self):
        if self.host.is_up and not self._is_leaving:
            self._is_leaving = True
            self.host.stop()
            self._return()

    def _return(self):
        if self.host.is_up:
            self.host.world.after(0.1, self._return)
        elif not (self.host.exit and self.host.exit.error):
            self._is_leaving = False
            self.host.start()

    def _censored(self, proposal):
        """Return a proposal with only a quorum of reports, its own first, and nothing else."""
        block = proposed_block(proposal, len(self.host.world.hosts))
        voters = self.host.world.observer.rosters[proposal.height].voters
        reports = sorted(
            (each for each in block.reports if each.signer in voters),
            key=lambda each: each.signer != proposal.signer,
        )
        return encode_proposal(
            make_block(block.parent, reports[: quorum(len(voters))], results=block.results),
            proposal.proposal.valid_view,
        )

    def _other_body(self, message):
        match message.kind:
            case Kind.CONTRIBUTION:
                return encode_contribution(
                    message.contribution.completions, speed=message.contribution.speed + 1
                )
            case Kind.RESULTS:
                return encode_results([replace(each, inputs=INVENTED) for each in message.results])
            case Kind.REPORT:
                return encode_report(replace(message.report, verdicts={}))
            case Kind.PROPOSAL:
                block = proposed_block(message, len(self.host.world.hosts))
                other = make_block(
                    block.parent, block.reports[::-1], block.faults, block.joins, results=block.results
                )
                return encode_proposal(other, message.proposal.valid_view)
            case Kind.PREVOTE | Kind.PRECOMMIT:
                return encode_vote(None if message.body else bytes(32))
        return message.body

    def _with_body(self, message, body):
        return sign(self.host.key, message.swarm, message.height, message.kind, body, message.view)
