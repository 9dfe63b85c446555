from dataclasses import replace

import pytest
from support.chains import ADDRESSES, KEYS, block_of, commit_of, founded, join, report, signed

from dgrpo.node.protocol.chain.chain import JOIN_WINDOW, Chain
from dgrpo.node.protocol.chain.rules import Rules, rules_of
from dgrpo.node.protocol.consensus.blocks import decode_block, encode_vote, make_block
from dgrpo.node.protocol.membership.invites import make_invite
from dgrpo.node.protocol.membership.roster import ROUNDS_TO_FORGIVE
from dgrpo.node.protocol.messages.bodies import Join, encode_join
from dgrpo.node.protocol.messages.signed import Kind
from dgrpo.node.protocol.messages.wire import Refused

A, B, C, D, E, F = KEYS[:6]


def test_round_1_waits_for_min_members():
    assert founded(3, min_members=3).height.round == 1
    with pytest.raises(Refused, match="too few"):
        founded(2, min_members=3)


def test_a_block_needs_a_quorum_of_this_rounds_reports_from_different_members():
    chain = founded()
    good = [report(chain, key, [A]) for key in (A, B, C)]
    following = chain.after(make_block(chain.parent, good))
    for reports in (good[:2], [*good[:2], good[0]], [*good[:2], report(chain, E, [A])]):
        with pytest.raises(Refused):
            chain.after(make_block(chain.parent, reports))
    with pytest.raises(Refused, match="this round's"):
        following.after(make_block(following.parent, good))
    with pytest.raises(Refused, match="does not follow"):
        chain.after(make_block(bytes(32), good))


def test_two_signed_contributions_void_both_and_two_reports_do_not_count():
    chain = founded()
    twice = tuple(signed(chain, D, Kind.CONTRIBUTION, body) for body in (b"work", b"other"))
    block = block_of(chain, faults=[twice])
    assert set(chain.outcomes(block)) == {A.peer_id, B.peer_id, C.peer_id}
    assert chain.read_commit(commit_of(chain, block).to_wire()).block.digest == block.digest

    framed = (twice[0], signed(chain, C, Kind.CONTRIBUTION, b"other"))
    reports = (report(chain, D, [A]), report(chain, D, [B]))
    for fault in ((twice[0], twice[0]), framed, (twice[0], reports[0]), reports):
        with pytest.raises(Refused):
            chain.after(block_of(chain, faults=[fault]))


def test_a_commit_needs_a_quorum_for_its_block_in_one_view_and_its_contributions():
    chain = founded()
    commit = commit_of(chain, block_of(chain))
    chain.check_commit(commit)
    two, vote = commit.precommits[:2], encode_vote(commit.block.digest)
    for third in (
        (),
        two[:1],
        (signed(chain, E, Kind.PRECOMMIT, vote),),
        (signed(chain, C, Kind.PREVOTE, vote),),
        (signed(chain, C, Kind.PRECOMMIT, vote, view=1),),
        (signed(chain, C, Kind.PRECOMMIT, encode_vote(None)),),
    ):
        with pytest.raises(Refused):
            chain.check_commit(replace(commit, precommits=two + third))
    swapped = (signed(chain, A, Kind.CONTRIBUTION, b"other"), *commit.contributions[1:])
    for contributions in (commit.contributions[1:], swapped):
        with pytest.raises(Refused, match="contributions"):
            chain.check_commit(replace(commit, contributions=contributions))


def test_an_invite_admits_as_many_keys_as_it_was_made_for():
    chain = founded(1)
    invite = make_invite(A, chain.genesis.swarm, ADDRESSES, uses=2)
    with pytest.raises(Refused, match="used up"):
        chain.after(block_of(chain, joins=[join(chain, key, invite) for key in (B, C, D)]))
    chain = chain.after(block_of(chain, joins=[join(chain, key, invite) for key in (B, C)]))
    assert len(chain.members) == 3
    with pytest.raises(Refused, match="used up"):
        chain.roster.admit(D.peer_id, invite.credential(D.peer_id))


def test_a_credential_is_no_use_to_another_key_or_swarm():
    chain = founded()
    with pytest.raises(Refused, match="secret is wrong"):
        chain.roster.admit(F.peer_id, make_invite(A, chain.genesis.swarm, ADDRESSES).credential(E.peer_id))
    with pytest.raises(Refused, match="not made for this swarm"):
        chain.roster.admit(F.peer_id, make_invite(A, bytes(32), ADDRESSES).credential(F.peer_id))
    with pytest.raises(Refused, match="admits by invite"):
        chain.roster.admit(F.peer_id, b"")


@pytest.mark.parametrize(("inviters", "allowed"), [("founder", [A]), ("members", [A, B])])
def test_only_the_manifests_inviters_invite(inviters, allowed):
    chain = founded(3, inviters=inviters)
    chain = chain.after(block_of(chain, leaves=[signed(chain, key, Kind.LEAVE) for key in (A, C)]))
    for inviter in (A, B, C, E):
        credential = make_invite(inviter, chain.genesis.swarm, ADDRESSES).credential(F.peer_id)
        if inviter in allowed:
            assert chain.roster.admit(F.peer_id, credential).inviter == inviter.peer_id
        else:
            with pytest.raises(Refused, match="may not invite"):
                chain.roster.admit(F.peer_id, credential)


def test_a_commit_stuffed_with_copies_is_refused_before_any_is_checked():
    chain = founded()
    wire = commit_of(chain, block_of(chain)).to_wire()
    wire.precommits[0].signature = b""
    wire.precommits.extend([wire.precommits[1]] * 2)
    with pytest.raises(Refused, match="more parts"):
        chain.read_commit(wire)


def test_open_and_allowlist_admission():
    assert founded(1, admission="open").roster.admit(B.peer_id, b"") is None
    listed = founded(1, admission="allowlist", allowlist=[B.peer_id])
    assert listed.roster.admit(B.peer_id, b"") is None
    with pytest.raises(Refused, match="allowlist"):
        listed.with_join(listed.roster, join(listed, C))


def test_a_leaver_may_return_without_an_invite_but_cannot_be_dragged_back():
    chain = founded(3)
    old_request = join(chain, D)
    chain = chain.after(block_of(chain, joins=[old_request]))
    chain = chain.after(block_of(chain, leaves=[signed(chain, D, Kind.LEAVE)]))
    assert D.peer_id not in chain.members
    with pytest.raises(Refused, match="before its signer left"):
        chain.after(block_of(chain, joins=[old_request]))
    assert (
        D.peer_id
        in chain.after(
            block_of(chain, joins=[signed(chain, D, Kind.JOIN, encode_join(Join(b"", 99)))])
        ).members
    )


def test_a_request_to_join_goes_stale():
    chain = founded(1)
    request = join(chain, B)
    with pytest.raises(Refused, match="another round"):
        chain.with_join(chain.roster, join(chain, B, last_round=0))
    for _ in range(JOIN_WINDOW + 1):
        chain = chain.after(block_of(chain))
    with pytest.raises(Refused, match="another round"):
        chain.with_join(chain.roster, request)


@pytest.mark.parametrize(
    ("version", "rounds_present", "is_dropped"),
    [
        (2, 0, True),
        (2, ROUNDS_TO_FORGIVE - 1, True),
        (2, ROUNDS_TO_FORGIVE, False),
        (1, 0, True),
        (1, 1, False),
    ],
)
def test_a_missed_round_counts_until_it_is_forgiven(version, rounds_present, is_dropped):
    chain = founded(max_missed=2, defenses=[])
    for present in ([A, B, C], *[[A, B, C, D]] * rounds_present, [A, B, C]):
        assert D.peer_id in chain.members
        chain = chain.after(block_of(chain, present, rules=rules_of(version)))
    assert (D.peer_id not in chain.members) == is_dropped


def test_no_block_may_go_back_to_earlier_rules_or_name_unknown_ones():
    chain = founded()
    chain = chain.after(block_of(chain))
    with pytest.raises(Refused, match="earlier rules"):
        chain.after(block_of(chain, rules=rules_of(1)))
    with pytest.raises(Refused, match="version 4; upgrade"):
        decode_block(block_of(chain, rules=Rules(4)).encoded, chain.genesis.swarm, 4)


def test_founding_members_come_to_vote_together_so_that_no_quick_liar_is_one_of_two():
    chain = Chain.founded(founded(min_members=4, defenses=[]).genesis)
    chain = chain.after(make_block(chain.parent, joins=[join(chain, key) for key in (B, C, D)]))
    assert chain.after(block_of(chain, [A, B])).voters == (A.peer_id,)
    assert chain.after(block_of(chain)).voters == chain.members


def test_one_double_vote_is_one_strike_and_cannot_be_made_of_honest_votes():
    chain = founded()
    vote, other = (signed(chain, D, Kind.PREVOTE, encode_vote(value)) for value in (None, bytes(32)))
    later = chain.after(block_of(chain))
    honest_ones = (
        vote,
        signed(chain, D, Kind.PREVOTE, other.body, view=1),
        signed(chain, D, Kind.PRECOMMIT, other.body),
        signed(later, D, Kind.PREVOTE, other.body),
        signed(chain, C, Kind.PREVOTE, other.body),
    )
    for honest in honest_ones:
        with pytest.raises(Refused, match="shows no fault"):
            later.after(block_of(later, faults=[(vote, honest)]))
    struck = later.after(block_of(later, faults=[(vote, other)]))
    assert struck.roster.strikes == {D.peer_id: (1,)}
    with pytest.raises(Refused, match="stale"):
        struck.after(block_of(struck, faults=[(vote, other)]))


def test_a_swarm_that_all_leave_at_once_keeps_its_roster():
    chain = founded(2)
    leaves = [signed(chain, key, Kind.LEAVE) for key in (A, B)]
    assert chain.after(block_of(chain, leaves=leaves)).members == chain.members


def test_the_swarm_id_covers_the_manifest():
    assert Chain.founded(founded(seed=1).genesis).parent != Chain.founded(founded(seed=2).genesis).parent


def test_a_proposer_cannot_put_an_oversized_message_in_its_block():
    chain = founded()
    with pytest.raises(Refused, match="oversized"):
        chain.after(block_of(chain, leaves=[signed(chain, KEYS[1], Kind.LEAVE, bytes(4096))]))
