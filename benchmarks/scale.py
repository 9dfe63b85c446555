"""Counts one round's messages and bytes against the roster's size, with real signatures and no network.

python benchmarks/scale.py 4 16 64 128

Every member runs the real agreement. One of them also takes each message through its inbox, which
gives the time that a member spends on the protocol.
"""

import json
import time
from collections import deque
from collections.abc import Iterable

import typer

from dgrpo.node.config.local import Local
from dgrpo.node.protocol.chain.amendments import Amendments
from dgrpo.node.protocol.chain.chain import Chain
from dgrpo.node.protocol.chain.states import state_digest
from dgrpo.node.protocol.consensus.agreement import Action, Agreement, Proposal, Vote
from dgrpo.node.protocol.consensus.blocks import VOTE_KINDS, Block, encode_proposal, encode_vote, make_block
from dgrpo.node.protocol.context import Context, Setup
from dgrpo.node.protocol.inbox import Inbox
from dgrpo.node.protocol.membership.genesis import make_genesis
from dgrpo.node.protocol.membership.roster import Roster
from dgrpo.node.protocol.messages.bodies import (
    Report,
    decode_contribution,
    encode_contribution,
    encode_report,
)
from dgrpo.node.protocol.messages.signed import Height, Kind, Signed, sign
from dgrpo.node.protocol.messages.wire import digest_of
from dgrpo.node.round.assembly import build_trainer
from dgrpo.node.round.checking import check
from dgrpo.node.round.contributing import contribute
from dgrpo.node.round.trainer import Trainer
from dgrpo.node.swarm.identity import Key, PeerId
from dgrpo.node.swarm.manifest import Manifest


def agree(chain: Chain, block: Block) -> list[Proposal | Vote]:
    members = [Agreement(chain.members, each, sum(chain.height)) for each in chain.members]
    on_the_way: deque[Proposal | Vote] = deque()
    said = []

    def send(actions: Iterable[Action]) -> None:
        on_the_way.extend(each for each in actions if isinstance(each, Proposal | Vote))

    for member in members:
        send([*member.start(), *member.offer(block.digest)])
    while on_the_way:
        said.append(on_the_way.popleft())
        for member in members:
            send(member.receive(said[-1]))
    if {member.decision and member.decision.value for member in members} != {block.digest}:
        raise SystemExit("the members did not all decide on the block")
    return said


def one_round(trainer: Trainer, size: int) -> dict[str, float]:
    keys = {key.peer_id: key for key in (Key(digest_of(str(each).encode())) for each in range(size))}
    genesis = make_genesis(trainer.manifest, min(keys), {})
    chain = Chain(
        Height(1), genesis.swarm, Roster(genesis, tuple(sorted(keys))), Amendments(genesis.manifest)
    )

    def signed(signer: PeerId, kind: Kind, body: bytes) -> Signed:
        return sign(keys[signer], genesis.swarm, chain.height, kind, body)

    dealt = chain.deal(len(trainer.dataset.training))
    bodies = {member: encode_contribution(contribute(trainer, share)) for member, share in dealt.items()}
    verdicts = {
        member: check(trainer, share, decode_contribution(bodies[member])) for member, share in dealt.items()
    }
    report = encode_report(Report(verdicts, bytes(32), bytes(32), state_digest(chain)))
    block = make_block(chain.parent, [signed(member, Kind.REPORT, report) for member in keys])
    messages = [*(signed(member, Kind.CONTRIBUTION, body) for member, body in bodies.items()), *block.reports]
    for each in agree(chain, block):
        if isinstance(each, Proposal):
            messages.append(signed(each.signer, Kind.PROPOSAL, encode_proposal(block, each.valid_view)))
        else:
            messages.append(signed(each.signer, VOTE_KINDS[each.step], encode_vote(each.value)))

    inbox, started = Inbox(Context(Setup(keys[chain.members[0]]), now=0.0), chain), time.process_time()
    refusals = [inbox.take(each.signer, each.to_wire()) for each in messages]
    if any(refusals) or not (commit := inbox.commit()):
        raise SystemExit("the inbox did not reach a commit")
    chain.after(commit.block)
    return {
        "members": size,
        "messages": len(messages) * (size - 1),
        "bytes": sum(each.to_wire().ByteSize() for each in messages) * (size - 1),
        "proposer_bytes": len(block.encoded) * (size - 1),
        "commit_bytes": commit.to_wire().ByteSize(),
        "member_seconds": time.process_time() - started,
    }


def main(sizes: list[int]) -> None:
    trainer = build_trainer(Manifest(), Local(threads=1))
    for size in sizes:
        print(json.dumps(one_round(trainer, size)), flush=True)


if __name__ == "__main__":
    typer.run(main)
