"""The rules that an amendment has to meet, on hand-made blocks."""

from dataclasses import replace

import pytest
from support.chains import ADDRESSES, KEYS, block_of, founded, join, signed

from dgrpo.node.errors import InputError
from dgrpo.node.protocol.chain.amendments import MAX_AMENDMENTS, Agreed, Amendments
from dgrpo.node.protocol.chain.rules import rules_of
from dgrpo.node.protocol.chain.states import decode_state, encode_state
from dgrpo.node.protocol.consensus.blocks import decode_block
from dgrpo.node.protocol.membership.invites import make_invite
from dgrpo.node.protocol.messages.amendment import Amendment
from dgrpo.node.protocol.messages.limits import JOIN_BYTES, block_bytes, contribution_bytes, request_bytes
from dgrpo.node.protocol.messages.signed import Kind
from dgrpo.node.protocol.messages.wire import Refused
from dgrpo.node.swarm.amendable import AMENDABLE, amended
from dgrpo.node.swarm.manifest import Manifest


def amendment(chain, key=KEYS[0], **fields):
    body = Amendment(**{"number": chain.amendments.next_number} | fields).encoded
    return signed(chain, key, Kind.AMENDMENT, body)


def after(chain, **fields):
    block = block_of(chain, amendment=amendment(chain, **fields))
    return chain.after(decode_block(block.encoded, chain.genesis.swarm, len(chain.members)))


def test_settings_hold_from_the_next_round_and_outlast_a_stored_state():
    chain = after(after(founded(), settings={"grpo.lr": 5e-5, "grace": 9}), settings={"grpo.lr": 1e-5})
    chain = after(chain, remove=KEYS[3].peer_id)
    assert (chain.manifest.grpo.lr, chain.manifest.grace) == (1e-5, 9)
    rates = [chain.amendments.in_round(each).manifest.grpo.lr for each in (1, 2, 3)]
    assert rates == [chain.genesis.manifest.grpo.lr, 5e-5, 1e-5]
    assert decode_state(encode_state(chain), chain.genesis) == chain


def test_the_deal_goes_on_from_the_next_row_when_the_prompts_change():
    def rows(chain):
        return [slot.row for slot in chain.slots(1000) if not slot.sample]

    chain, dealt = founded(**{"grpo.prompts": 4}), []
    for prompts in (7, 2, 2, 5):
        dealt += rows(chain)
        chain = after(chain, settings={"grpo.prompts": prompts})
    assert dealt + rows(chain) == rows(founded(**{"grpo.prompts": 4 + 7 + 2 + 2 + 5}))


@pytest.mark.parametrize("key", [each for each in Manifest().flat() if each not in AMENDABLE])
def test_a_key_that_is_not_listed_is_refused(key):
    with pytest.raises(InputError, match=f"{key} cannot be changed in a running swarm"):
        amended(Manifest(), {key: Manifest().flat()[key]})


@pytest.mark.parametrize(
    ("founding", "fields", "cause"),
    [
        ({}, {"key": KEYS[1], "stop_round": 0}, "only the founder"),
        ({}, {"settings": {"slack": 1.0}}, "slack cannot be changed"),
        ({}, {"settings": {"model.name": "other"}}, "model.name cannot be changed"),
        ({}, {"settings": {"grpo.rl": 0.1}}, "did you mean grpo.lr"),
        ({}, {"settings": {"grpo.lr": -1}}, "bad value for grpo.lr"),
        ({}, {"settings": {"grpo.group": 2.5}}, "bad value for grpo.group"),
        ({}, {"settings": {"grace": 0.01}}, "cannot go under 1 s"),
        ({}, {"settings": {"sampling.max_tokens": 20_000}}, "need larger messages"),
        ({}, {"number": 2, "stop_round": 0}, "not the next in order"),
        ({}, {"remove": KEYS[0].peer_id}, "cannot remove itself"),
        ({}, {"remove": KEYS[7].peer_id}, "not in this swarm"),
        ({"defenses": [], "heterogeneous": True}, {"settings": {"sampling.max_tokens": 65}}, "may not read"),
        ({"slack": 0.05}, {"settings": {"grpo.lr": 0.01}}, "limit on a forged anchor"),
        ({"defenses": ["outlier"]}, {"settings": {"grpo.group": 2}}, "fewer completions to compare"),
        ({"defenses": [], "heterogeneous": True}, {"settings": {"grpo.prompts": 2}}, "fewer completions"),
    ],
)
def test_a_block_with_a_bad_amendment_is_refused(founding, fields, cause):
    with pytest.raises(Refused, match=cause):
        after(founded(**founding), **fields)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff",
        b'{"number":1}',
        b'{"number":1,"stop_round":0,"settings":{"grace":5}}',
        b'{"number":1,"settings":{"grace":NaN}}',
        b'{"number":1,"settings":{"grpo.schedule":"\\u001b[2J"}}',
        b'{"number":1,"remove":"x"}',
        b'{"number":1,"stop_round":0,"more":1}',
    ],
)
def test_an_unreadable_amendment_is_refused(body):
    chain = founded()
    with pytest.raises(Refused, match="unreadable"):
        chain.after(block_of(chain, amendment=signed(chain, KEYS[0], Kind.AMENDMENT, body)))


def test_an_amendment_counts_once_while_it_is_fresh_and_only_under_rules_that_have_them():
    chain = founded()
    first = amendment(chain, settings={"grace": 5})
    with pytest.raises(Refused, match="rules have no amendments"):
        chain.after(block_of(chain, amendment=first, rules=rules_of(2)))
    once = chain.after(block_of(chain, amendment=first))
    with pytest.raises(Refused, match="not the next in order"):
        once.after(block_of(once, amendment=first))
    for _ in range(9):
        chain = chain.after(block_of(chain))
    with pytest.raises(Refused, match="from another round"):
        chain.after(block_of(chain, amendment=first))


def test_an_evicted_founder_may_not_amend():
    chain = founded()
    chain = replace(chain, roster=replace(chain.roster, evicted={KEYS[0].peer_id: 0}))
    with pytest.raises(Refused, match="has been evicted"):
        after(chain, stop_round=0)


def test_no_block_follows_the_last_round():
    chain = after(founded(), stop_round=2)
    chain = chain.after(block_of(chain))
    with pytest.raises(Refused, match="has stopped the swarm"):
        chain.after(block_of(chain))


def test_a_removed_member_comes_back_neither_with_its_key_nor_with_its_invite():
    chain = founded()
    invite = make_invite(KEYS[0], chain.genesis.swarm, ADDRESSES, uses=3)
    chain = chain.after(block_of(chain, joins=[join(chain, KEYS[4], invite)]))
    chain = after(chain, remove=KEYS[4].peer_id)
    with pytest.raises(Refused, match="the founder removed this key"):
        chain.with_joins([join(chain, KEYS[4])])
    with pytest.raises(Refused, match="used up"):
        chain.with_joins([join(chain, KEYS[5], invite)])
    assert KEYS[5].peer_id in chain.with_joins([join(chain, KEYS[5])]).members


def test_the_roster_of_larger_rounds_stays_within_the_founding_limit_on_a_call():
    chain = after(founded(), settings={"grpo.prompts": 512, "sampling.max_tokens": 32})
    limit, most = request_bytes(chain.genesis.manifest), chain.amendments.most_members
    assert block_bytes(chain.manifest, most) < limit < block_bytes(chain.manifest, most + 2)
    assert contribution_bytes(chain.manifest, chain.manifest.slots) < limit
    full = replace(chain.roster, members=(*chain.members, *map(str, range(most - len(chain.members)))))
    with pytest.raises(Refused, match="the roster is full"):
        chain.with_join(full, join(chain, KEYS[5]))


def test_after_the_most_amendments_a_swarm_can_still_be_stopped():
    filler = Agreed(0, Amendment(number=1, settings={"grace": 5}).encoded)
    chain = founded()
    chain = replace(chain, amendments=Amendments(chain.manifest, (filler,) * MAX_AMENDMENTS))
    with pytest.raises(Refused, match="can only be stopped"):
        after(chain, settings={"grace": 6})
    assert after(chain, stop_round=0).is_stopped


def test_every_listed_key_fits_in_one_amendment():
    longest = dict.fromkeys(AMENDABLE, 1.2345678901234567e-100)
    assert len(Amendment(number=MAX_AMENDMENTS, settings=longest).encoded) <= JOIN_BYTES
